"""Finding a data set by its name or path, or taking it from Python, and telling its kind."""

import contextlib
import functools
import itertools
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cltrain.data.convert import images, tokens
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.dataset import KEYS, Dataset, usual_names
from cltrain.data.read import (
    archives,
    benchmarks,
    folders,
    manifest,
    split_names,
    texts,
    torch_datasets,
)
from cltrain.data.read.benchmarks import BENCHMARKS, squeezed
from cltrain.data.read.image_list import ImageList
from cltrain.errors import InputError, Notice, RunError, check_known
from cltrain.options.defaults import TEXT_MODEL, Kind
from cltrain.options.presets import DATASETS
from cltrain.options.run import SourceOptions

SAMPLE = Path(__file__).with_name("fashion_sample.npz")

# The MLP may diverge on larger images than these. Colour arrays of just 32 × 32 keep it.
_LEAST_SIDE, _LEAST_SIDE_IN_COLOUR = 64, 32
_LISTED, _OPENED = 2000, 40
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
    options: SourceOptions,
    given: Any = None,
    like: SampleFormat | None = None,
    needs: ModelNeeds | None = None,
) -> Dataset:
    """Reads the data set that `options` names, or takes `given`, which is data from Python.

    The samples get the format `like`, if a model has already learned from one. Otherwise the data
    and the model's `needs` decide it.
    """
    needs = needs or ModelNeeds()
    if tokenizer := (like or needs).tokenizer:
        if given is None and name_of(options.dataset):
            raise InputError(f"the model reads texts, but {options.dataset} holds images")
        format = like or SampleFormat(tokens.example(tokenizer), tokenizer=tokenizer)
        with _reading(options.dataset):
            return texts.read(options, given, format, is_first=like is None)
    if holds_texts(options, given):
        raise InputError(
            f"the data holds texts, but the model reads none: start a run whose --model is a text "
            f"encoder, such as {TEXT_MODEL}"
        )
    if given is not None:
        if datasets := torch_datasets.datasets_in(given):
            return torch_datasets.read(datasets, options, like, needs)
        return Dataset.from_arrays(given, like, needs)
    name, data_dir = name_of(options.dataset), Path(options.data_dir).expanduser()
    path = SAMPLE if name == "fashion-sample" else Path(options.dataset).expanduser()
    found: ImageList | dict[str, Any]
    with _reading(path):
        if name in _TORCHVISION:
            path, found = data_dir, read_named(name, data_dir)
        elif name in BENCHMARKS:
            path = _benchmark_folder(name, data_dir)
            found = BENCHMARKS[name].read(path)
        else:
            found = _read_path(path, (like or SampleFormat).revision, options.label_column)
    try:
        if isinstance(found, ImageList):
            return found.dataset(options.workers, like, needs)
        dataset = Dataset.from_arrays(found, like, needs, from_file=True)
        dataset.is_curated = name is not None
        return dataset
    except InputError as error:
        raise InputError(error if str(path) in str(error) else f"{path}: {error}") from None


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _read_path(path: Path, revision: int, label_column: str | None) -> ImageList | dict[str, Any]:
    if path.is_dir():
        for folder in folders.unwrapped(path):
            for benchmark in BENCHMARKS.values():
                if benchmark.is_in(folder):
                    return benchmark.read(folder)
        return ImageList(folders.entries_in(path))
    if not path.exists():
        if not (path.suffix or len(path.parts) > 1):
            check_known("data set", str(path), DATASETS)
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() in manifest.SUFFIXES:
        return manifest.read_with_split(path, revision, label_column)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz"):
        raise InputError(f"{path} is an archive: unpack it, and give its folder")
    for other in split_names.counterparts(path):
        split_names.note_unused(other, f"save its arrays in {path.name}, as x_test and y_test")
    return archives.read_npz(path)


def _benchmark_folder(name: str, data_dir: Path) -> Path:
    if root := benchmarks.locate(name, data_dir) or benchmarks.locate(name, Path()):
        return root
    raise InputError(
        f"{name} is not in {data_dir}, and is not downloaded: unpack it to "
        f"{data_dir / BENCHMARKS[name].folder}, give --data-dir the folder that holds it, or give "
        f"--dataset a file of its arrays, such as {name}.npz"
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


def holds_texts(options: SourceOptions, given: Any = None) -> bool:
    """Whether the data is texts, at a glance."""
    with _glancing():
        return (given is not None or not name_of(options.dataset)) and texts.are_in(options, given)
    return False


def kind_of(options: SourceOptions, given: Any = None) -> Kind | None:
    """Tells texts, photos and feature vectors from other data, at a glance."""
    if holds_texts(options, given):
        return "texts"
    with _glancing():
        return _kind_of_path(options) if given is None else _kind_of_object(given)
    return None


@contextlib.contextmanager
def _glancing() -> Iterator[None]:
    """Hides faults and notices, which `load` will name."""
    faults = InputError, *archives.DAMAGED, LookupError, TypeError, StopIteration
    with contextlib.suppress(*faults), warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        yield


def _kind_of_path(options: SourceOptions) -> Kind | None:
    name, path = name_of(options.dataset), Path(options.dataset).expanduser()
    if name in benchmarks.BENCHMARKS:
        path = _benchmark_folder(name, Path(options.data_dir).expanduser())
    elif name:
        return None
    if path.is_dir():
        files = (file for file in folders.files_in(path) if images.is_image(Path(file)))
        return _kind_of_files(sorted(itertools.islice(files, _LISTED)))
    if path.suffix.lower() in manifest.SUFFIXES:
        return _kind_of_manifest(path.absolute(), options.label_column, path.stat().st_ctime_ns)
    with archives.opened(path) as archive:
        shape, dtype = archives.shape_and_dtype(archive, usual_names(archive.files)["x_train"])
    return _kind_of_sample(shape[1:], dtype == np.uint8)


@functools.lru_cache(maxsize=16)  # A sweep asks once for each of its runs.
def _kind_of_manifest(file: Path, label_column: str | None, _version: int) -> Kind | None:
    entries = manifest.read(file, label_column=label_column).entries
    return _kind_of_files([entry.path for entry in entries])


def _kind_of_object(given: Any) -> Kind | None:
    if parts := torch_datasets.datasets_in(given):
        sample = torch_datasets.first_input(parts[0])
    else:
        sample = given[usual_names(given)["x_train"] if isinstance(given, Mapping) else 0]
        sample = sample[0] if isinstance(sample, torch.Tensor | list) else np.asarray(sample)[0]
    if isinstance(sample, Image.Image):
        return _kind_of_headers([images.header_of(sample)])
    sample = sample if isinstance(sample, torch.Tensor) else np.asarray(sample)
    return _kind_of_sample(tuple(sample.shape), str(sample.dtype).endswith("uint8"))


def _kind_of_files(paths: Sequence[str]) -> Kind | None:
    return _kind_of_headers(images.headers(paths[:: len(paths) // _OPENED + 1]))


def _kind_of_headers(found: Sequence[images.Header]) -> Kind | None:
    side = statistics.median_low(min(header.height, header.width) for header in found)
    least = _LEAST_SIDE_IN_COLOUR if any(header.colour for header in found) else _LEAST_SIDE
    return "photos" if side >= least else None


def _kind_of_sample(shape: Sequence[int], of_bytes: bool) -> Kind | None:
    if len(shape) == 1:
        return None if of_bytes else "vectors"
    *channels, side, long_side = sorted(shape)
    if channels == [3] and side >= _LEAST_SIDE_IN_COLOUR and long_side > _LEAST_SIDE_IN_COLOUR:
        return "photos"
    return "photos" if of_bytes and channels in ([], [1]) and side >= _LEAST_SIDE else None
