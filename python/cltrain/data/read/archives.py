"""Arrays in files: npz, and MNIST's IDX."""

import contextlib
import gzip
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cltrain.data import memory_limits
from cltrain.data.convert.arrays import chunks, mapped_to_file
from cltrain.data.dataset import usual_names
from cltrain.errors import InputError, RunError

DAMAGED = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)
IDX_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_BYTES_AT_ONCE = 1 << 20


def read_npz(path: Path) -> dict[str, Any]:
    """The arrays of an npz file by name. Those that a data set does not use are None."""
    with opened(path) as archive:
        used = usual_names(archive.files)
        check_size(path, archive, list(used.values()))
        return dict.fromkeys(archive.files) | {
            name: _unpacked(archive, name) if key.startswith("x_") else archive[name]
            for key, name in used.items()
        }


def _unpacked(archive: Any, name: str) -> np.ndarray:
    """Unpacks an array of samples piece by piece, without holding it in memory."""
    with archive.zip.open(_member(archive, name)) as member:
        shape, in_fortran_order, dtype = _header(member)
        if len(shape) < 2 or 0 in shape or dtype.kind not in "biufc":
            return archive[name]  # It is refused later, with the cause.
        if in_fortran_order:  # No sample lies in one piece, so the array is read whole.
            pieces: Iterator[bytes] = (rows.tobytes() for _, rows in chunks(archive[name]))
        else:
            pieces = iter(lambda: member.read(_BYTES_AT_ONCE), b"")
        contents = mapped_to_file(pieces)
    if len(contents) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} does not hold the {shape[0]} samples that its header gives")
    return contents.view(dtype).reshape(shape)


def _header(member: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def shape_and_dtype(archive: Any, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of an array in an open npz file, which is not unpacked for it."""
    with archive.zip.open(_member(archive, name)) as member:
        shape, _, dtype = _header(member)
    return shape, dtype


def _member(archive: Any, name: str) -> zipfile.ZipInfo:
    return archive.zip.getinfo(name if name in archive.zip.namelist() else f"{name}.npy")


def check_size(path: Path, archive: Any, names: list[str]) -> None:
    """Refuses an npz file whose arrays of those names unpack to more than the limit."""
    memory_limits.check_unpacked(path, sum(_member(archive, name).file_size for name in names))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """An npz file, open for reading. Damage that shows within the block is an `InputError`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            yield archive
    except (InputError, RunError):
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
            memory_limits.check_unpacked(path, count := math.prod(shape))
            values = np.frombuffer(file.read(count + 1), np.uint8)
        if len(values) != count:
            raise ValueError(f"it does not hold the {count} values that its header gives")
    except InputError:
        raise
    except DAMAGED as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return values.reshape(shape)
