"""Rows of an array in a temporary file, so that reading a data set never holds it twice."""

import math
import tempfile
import weakref

import numpy as np

from cltrain.errors import StorageError

_KEPT_IN_MEMORY = 1 << 20


class Spool:
    """An array that is written from start to end, and then read by row numbers."""

    def __init__(self, sample_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.dtype, self._sample_shape, self._size = dtype, sample_shape, 0
        self._row_bytes = math.prod(sample_shape) * dtype.itemsize
        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of whole rows written, and the shape of one."""
        return self._size // max(1, self._row_bytes), *self._sample_shape

    def write(self, data: bytes) -> None:
        """Appends the bytes of rows in C order."""
        try:
            self._size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"the data is unpacked to {tempfile.gettempdir()} while it is read, and that "
                f"failed ({error.strerror}): set TMPDIR to a folder with more room"
            ) from error

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), self._row_bytes), np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
            self._file.seek(int(rows[start]) * self._row_bytes)
            self._file.readinto(batch[start:stop].data)
        return batch.view(self.dtype).reshape(len(rows), *self._sample_shape)
