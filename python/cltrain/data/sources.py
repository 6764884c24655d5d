"""Finding a data set by its name or path."""

import gzip
import math
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cltrain.config import Config
from cltrain.data.dataset import KEYS, Dataset
from cltrain.errors import InputError, check_known

SAMPLE = Path(__file__).with_name("fashion_sample.npz")

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_DAMAGED = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)


def load(config: Config) -> Dataset:
    spellings = {name.replace("-", ""): name for name in ["fashion-sample", *_TORCHVISION]}
    name = spellings.get(config.dataset.lower().replace("-", "").replace("_", ""))
    path = SAMPLE if name == "fashion-sample" else Path(config.dataset).expanduser()
    if name in _TORCHVISION:
        path = Path(config.data_dir).expanduser()
        arrays = read_named(name, path)
    else:
        if not (path.exists() or path.suffix or len(path.parts) > 1):
            check_known("data set", config.dataset, list(spellings.values()))
        arrays = _read_npz(path)
    try:
        return Dataset.from_arrays(arrays, images=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_npz(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not an npz file" if path.is_dir() else f"{path} does not exist"
        )
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            # Other arrays are only named, for the message about a missing one.
            wanted = (*KEYS, "class_names")
            return {k.lower(): archive[k] if k.lower() in wanted else None for k in archive.files}
    except _DAMAGED as error:
        raise InputError(
            f"{path} is damaged, or is no npz file of plain arrays: {error}"
        ) from error


def read_named(name: str, folder: Path) -> dict[str, Any]:
    import torchvision  # takes seconds, which a run on an npz file need not pay

    source = getattr(torchvision.datasets, _TORCHVISION[name])
    if name.endswith("mnist") and any(_idx_path(folder, stem) for stem in _IDX_FILES.values()):
        arrays = {key: _read_idx(folder, stem) for key, stem in _IDX_FILES.items()}
        return arrays | {"class_names": source.classes}
    try:
        train, test = (source(str(folder), train=part, download=True) for part in (True, False))
    except (*_DAMAGED, RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} is missing or damaged in {folder}, and could not be downloaded: give "
            f"--data-dir a folder that holds it ({' '.join(str(error).split())})"
        ) from error
    parts = (train.data, train.targets, test.data, test.targets)
    return dict(zip(KEYS, parts, strict=True)) | {"class_names": train.classes}


def _idx_path(folder: Path, stem: str) -> Path | None:
    # Browsers unpack the files, and some mirrors spell them "train-images.idx3-ubyte".
    names = (f"{stem}.gz", stem, stem.replace("-idx", ".idx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read_idx(folder: Path, stem: str) -> np.ndarray:
    if (path := _idx_path(folder, stem)) is None:
        raise InputError(f"{folder} holds some of the four data files, but not {stem}.gz")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if len(data) < 4 or data[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values)} values, not {math.prod(shape)}")
    except _DAMAGED as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return values.reshape(shape)
