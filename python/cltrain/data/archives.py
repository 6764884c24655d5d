"""Arrays in files: npz, and MNIST's IDX."""

import gzip
import math
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cltrain.data import room
from cltrain.data.dataset import KEYS
from cltrain.errors import InputError

DAMAGED = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)
IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_OTHER_NAMES = [
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("x", "y"),
    ("images", "labels"),
    ("features", "labels"),
]


def read_npz(path: Path, wanted: tuple[str, ...] = (*KEYS, "class_names")) -> dict[str, Any]:
    """The wanted arrays of an npz file by their usual names, or all of them if none is wanted.

    Any other array is listed with the value None, so that a message can say what the file holds.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = {name.lower(): name for name in archive.files}
            if wanted and not names.keys() & KEYS:
                other = next(
                    (spelling for spelling in _OTHER_NAMES if names.keys() >= set(spelling)), ()
                )
                names |= {key: names[spelling] for key, spelling in zip(KEYS, other, strict=False)}
            for part in ("val", "valid") if wanted and not names.keys() & KEYS[2:] else ():
                names |= {f"{v}_test": names[key] for v in "xy" if (key := f"{v}_{part}") in names}
            used = {key: name for key, name in names.items() if key in wanted or not wanted}
            members = (
                member
                for member in zipfile.ZipFile(file).infolist()
                if member.filename[:-4] in used.values()
            )
            room.check_unpacked(path, sum(member.file_size for member in members))
            return dict.fromkeys(names) | {key: archive[name] for key, name in used.items()}
    except InputError:
        raise
    except (*DAMAGED, MemoryError) as error:
        hint = " Save text labels with .astype(str)." if "pickle" in str(error) else ""
        raise InputError(
            f"{path} is damaged, or is no npz file of plain arrays: {error}.{hint}"
        ) from error


def idx_path(folder: Path, stem: str) -> Path | None:
    """The IDX file of that name in the folder, packed or not, or None if there is none."""
    # Browsers unpack the files, and some mirrors spell them "train-images.idx3-ubyte".
    names = (f"{stem}.gz", stem, stem.replace("-idx", ".idx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_idx(folder: Path, stem: str) -> np.ndarray:
    """Reads one of the four IDX files of MNIST or Fashion-MNIST."""
    if (path := idx_path(folder, stem)) is None:
        raise InputError(f"{folder} holds some of the four data files, but not {stem}.gz")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if len(start := file.read(4)) < 4 or start[:3] != b"\0\0\x08":
                raise ValueError("it does not start as an IDX file of bytes does")
            shape = np.frombuffer(file.read(4 * start[3]), ">u4", count=start[3]).tolist()
            room.check_unpacked(path, count := math.prod(shape))
            values = np.frombuffer(file.read(count + 1), np.uint8)
        if len(values) != count:
            raise ValueError(f"it does not hold the {count} values that its header gives")
    except InputError:
        raise
    except DAMAGED as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return values.reshape(shape)
