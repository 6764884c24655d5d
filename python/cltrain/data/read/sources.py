"""Finding a data set by its name or path, or taking it from Python."""

from pathlib import Path
from typing import Any

from cltrain.data.convert.sample_format import Form, Needs
from cltrain.data.dataset import KEYS, Dataset
from cltrain.data.read import archives, benchmarks, folders, image_list, manifest, torch_datasets
from cltrain.data.read.benchmarks import BENCHMARKS, squeezed
from cltrain.data.read.image_list import Listing
from cltrain.errors import InputError, RunError, check_known
from cltrain.options.presets import DATASETS
from cltrain.options.run import Config

SAMPLE = Path(__file__).with_name("fashion_sample.npz")

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


def name_of(dataset: str) -> str | None:
    """The usual spelling of a named data set, or None if `dataset` is a path."""
    return next((name for name in DATASETS if squeezed(name) == squeezed(dataset)), None)


def load(
    config: Config, given: Any = None, like: Form | None = None, needs: Needs | None = None
) -> Dataset:
    """Reads the data set that `config` names, or takes `given`, which is data from Python.

    The samples get the form `like`, if a model has already learned from one. Otherwise the data
    and the model's `needs` decide it.
    """
    needs = needs or Needs()
    if given is not None:
        if datasets := torch_datasets.parts_of(given):
            return torch_datasets.read(datasets, config, like, needs)
        return Dataset.from_arrays(given, like, needs)
    name, data_dir = name_of(config.dataset), Path(config.data_dir).expanduser()
    path = SAMPLE if name == "fashion-sample" else Path(config.dataset).expanduser()
    found: Listing | dict[str, Any]
    try:
        if name in _TORCHVISION:
            path, found = data_dir, read_named(name, data_dir)
        elif name in BENCHMARKS:
            path = place_of_benchmark(name, data_dir)
            found = BENCHMARKS[name].read(path) if path.is_dir() else archives.read_npz(path)
        else:
            found = _read_path(path, (like or Form).revision, config.label_column)
    except RunError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    try:
        if isinstance(found, Listing):
            return found.dataset(config, like, needs)
        dataset = Dataset.from_arrays(found, like, needs, from_file=True)
        dataset.is_curated = name is not None
        return dataset
    except InputError as error:
        raise InputError(error if str(path) in str(error) else f"{path}: {error}") from None


def _read_path(path: Path, revision: int, label_column: str | None) -> Listing | dict[str, Any]:
    if path.is_dir():
        for folder in folders.levels_down(path):
            for benchmark in BENCHMARKS.values():
                if benchmark.is_in(folder):
                    return benchmark.read(folder)
        return folders.read(path)
    if not path.exists():
        if not (path.suffix or len(path.parts) > 1):
            check_known("data set", str(path), DATASETS)
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() in manifest.SUFFIXES:
        return manifest.read_with_test_list(path, revision, label_column)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz"):
        raise InputError(f"{path} is an archive: unpack it, and give its folder")
    for other in image_list.counterparts(path):
        image_list.note_unused(other, f"save its arrays in {path.name}, as x_test and y_test")
    return archives.read_npz(path)


def place_of_benchmark(name: str, data_dir: Path) -> Path:
    """The folder or the npz file that holds one of `BENCHMARKS`."""
    if root := benchmarks.locate(name, data_dir):
        return root
    if (packed := Path(f"{name}.npz")).is_file():
        return packed
    if root := benchmarks.locate(name, Path()):
        return root
    raise InputError(
        f"{name} is not in {data_dir}, and is not downloaded: unpack it to "
        f"{data_dir / BENCHMARKS[name].folders[0]}, or give --data-dir the folder that holds it"
    )


def read_named(name: str, folder: Path) -> dict[str, Any]:
    """The arrays of one of torchvision's data sets, which is downloaded if it is missing."""
    import torchvision  # takes seconds, which a run on an npz file need not pay

    source, stems = getattr(torchvision.datasets, _TORCHVISION[name]), archives.IDX_FILES
    if name.endswith("mnist") and any(archives.idx_path(folder, stem) for stem in stems.values()):
        arrays = {key: archives.read_idx(folder, stem) for key, stem in stems.items()}
        return arrays | {"class_names": source.classes}
    try:
        train, test = (source(str(folder), train=part, download=True) for part in (True, False))
    except (*archives.DAMAGED, RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} is missing or damaged in {folder}, and could not be downloaded: give "
            f"--data-dir a folder that holds it ({' '.join(str(error).split())})"
        ) from error
    columns = (train.data, train.targets, test.data, test.targets)
    return dict(zip(KEYS, columns, strict=True)) | {"class_names": train.classes}
