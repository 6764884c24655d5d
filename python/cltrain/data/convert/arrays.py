"""Converting arrays of any dtype, range and layout to stored samples, a few rows at a time."""

import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from cltrain.data.convert.sample_format import (
    DARK,
    ModelNeeds,
    PixelRange,
    SampleFormat,
    choose,
    kind_of,
    usual,
)
from cltrain.errors import InputError, StorageError, notify
from cltrain.options import limits

_NUMBERS_AT_ONCE = 1 << 17
# Inputs so many times larger or smaller than those of training are probably in other units.
_OTHER_UNITS = 50


def mapped_to_file(pieces: Iterable[bytes]) -> np.ndarray:
    """The bytes in a temporary file, which takes no memory but what is being read."""
    with tempfile.TemporaryFile(buffering=0) as file:
        for piece in pieces:
            try:
                while piece:  # A disk that is nearly full takes only a part.
                    piece = piece[file.write(piece) :]
            except OSError as error:
                raise StorageError(
                    f"the data is unpacked to {tempfile.gettempdir()} while it is read, and that "
                    f"failed ({error.strerror}): set TMPDIR to a folder with more room"
                ) from error
        return np.memmap(file, mode="r") if file.tell() else np.empty(0, np.uint8)


class Source(Protocol):
    """Samples as the user gave them, which can be read by row numbers."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples, and the shape of one."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the numbers."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class _TensorSource:
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype:
        return as_numpy(self.tensor.new_empty(0)).dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self.tensor.device.type == "cpu" and self.tensor.dtype != torch.bfloat16:
            return as_numpy(self.tensor)[rows]
        return as_numpy(self.tensor[torch.from_numpy(rows)])


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The tensor's numbers on the CPU. NumPy has no bf16, so that becomes fp32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()


def source_of(key: str, given: Any) -> Source:
    """Checks an array, a tensor or a nested list of samples. An array is not copied."""
    try:
        source: Source = _TensorSource(given) if isinstance(given, Tensor) else np.asarray(given)
        if source.dtype.kind not in "biufc":
            raise TypeError(f"it holds {source.dtype}")
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be an array of numbers: {error}") from error
    if len(source.shape) < 2 or 0 in source.shape:
        raise InputError(f"{key} must hold one sample a row, but has shape {source.shape}")
    if len(source.shape) > 2:
        pixels = math.prod(sorted(source.shape[1:])[-2:])
        limits.check(f"pixels in an image of {key}", pixels, limits.PIXELS)
    return source


def _rows_at_once(source: Source) -> int:
    return max(1, _NUMBERS_AT_ONCE // math.prod(source.shape[1:]))


def chunks(source: Source) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a few rows at a time, each time with the number of the first."""
    count, step = source.shape[0], _rows_at_once(source)
    for start in range(0, count, step):
        yield start, source[np.arange(start, min(count, start + step))]


class Scan(NamedTuple):
    """An array's range, and the maximum pixel values for which uint8 loses nothing."""

    span: PixelRange
    exact_at: frozenset[float] = frozenset({1, 255, 65535})

    def joined(self, other: "Scan") -> "Scan":
        """The scan of two arrays together."""
        return Scan(self.span.joined(other.span), self.exact_at & other.exact_at)


def scan_further(key: str, chunk: np.ndarray, start: int, so_far: Scan | None) -> Scan:
    """Adds the rows from `start` on to the scan so far. It refuses NaN and infinity."""
    chunk = np.abs(chunk) if chunk.dtype.kind == "c" else chunk
    found = Scan(PixelRange(float(chunk.min()), float(chunk.max())))
    most = float(np.finfo(np.float32).max)
    if not -most <= found.span.black <= found.span.white <= most:
        finite = np.abs(chunk.astype(np.float64)).reshape(len(chunk), -1) <= most
        raise InputError(
            f"sample {start + finite.all(1).argmin()} of {key} holds NaN or infinity, or a number "
            "too large for fp32"
        )
    found = found.joined(so_far or found)
    tolerance = 0.13 if chunk.dtype == np.float16 else 1e-3

    def is_exact(white: float) -> bool:
        if found.span.black < 0 or found.span.white > white * (1 + 1e-6):
            return False
        if chunk.dtype.kind != "f" and white <= 255:
            return True
        shades = chunk.astype(np.float32) * np.float32(255 / white)
        return bool(np.abs(shades - shades.round()).max() < tolerance)

    return found._replace(exact_at=frozenset(filter(is_exact, found.exact_at)))


def _scan(key: str, source: Source) -> Scan:
    """Reads all numbers of a source once."""
    found = None
    for start, chunk in chunks(source):
        found = scan_further(key, chunk, start, found)
    assert found is not None
    return found


def channels_first(key: str, batch: np.ndarray) -> np.ndarray:
    """A view of NHW, NHWC or NCHW images as NCHW. Any other batch is returned as it is."""
    if batch.ndim == 3:
        return batch[:, None]
    if batch.ndim != 4 or batch.shape[1] == batch.shape[3] > 4:
        return batch
    if batch.shape[1] == batch.shape[3] > 1:
        raise InputError(f"{key} has samples of {batch.shape[1:]}, which may be HWC or CHW")
    return batch.transpose(0, 3, 1, 2) if batch.shape[3] < batch.shape[1] else batch


def _are_images(key: str, source: Source, values: Scan, needs: ModelNeeds, from_file: bool) -> bool:
    """Whether numbers that are not bytes are pixels, as far as their shape and range can tell."""
    shape, kind, (low, high) = source.shape[1:], source.dtype.kind, values.span
    pixels = usual(values.span)
    exact = pixels.black == 0 and pixels.white in values.exact_at
    if kind == "c" or len(shape) > 3 or (needs.is_users and not from_file):
        return False
    if len(shape) == 1:
        square = any(math.isqrt(shape[0] // n) ** 2 * n == shape[0] for n in (1, 3))
        may_be_ids = needs.is_users and kind != "f"
        bright = high > max(1, 0.75 * pixels.white)
        if flattened := square and shape[0] >= 64 and exact and bright and not may_be_ids:
            notify(f"the rows of {key} are taken as flattened images, with the range {pixels}")
        return flattened
    if kind != "f":
        return True
    if high <= 1:
        sides = sorted(shape)[-2:]
        has_channels = len(shape) == 3 and min(shape) in (1, 3)
        return low >= 0 and (has_channels or min(sides) >= 8 or needs.side is not None)
    # Standardized images, and most measurements that are no images, have negative or small values.
    return low >= 0 and high >= DARK


def _first_format(
    key: str, source: Source, values: Scan, needs: ModelNeeds, from_file: bool
) -> SampleFormat:
    """Images become bytes if that loses nothing, and floats in [0, 1] otherwise."""
    empty, kind = np.empty((0, *source.shape[1:]), source.dtype), source.dtype.kind
    if source.dtype == np.uint8 or _are_images(key, source, values, needs, from_file):
        black, white = usual(values.span)
        exact = source.dtype == np.uint8 or (black == 0 and white in values.exact_at)
        shape, dtype = channels_first(key, empty).shape, torch.uint8 if exact else torch.float32
        return SampleFormat(
            torch.empty(shape, dtype=dtype), scaled=None if exact else (black, white)
        )
    channels_last = empty.ndim == 4 and empty.shape[3] in (1, 3) and empty.shape[1] > 4
    if from_file or (channels_last and not needs.is_users):
        empty = channels_first(key, empty)
    if kind == "c":
        dtype = torch.complex64 if source.dtype.itemsize == 8 else torch.complex128
    elif kind == "f" or not needs.is_users or (kind == "b" and from_file):
        dtype = torch.float32
    else:  # an embedding takes only these two integer types
        dtype = torch.bool if kind == "b" else torch.int32 if source.dtype == "i4" else torch.int64
    largest = max(-values.span.black, values.span.white)
    return SampleFormat(torch.empty(empty.shape, dtype=dtype), largest=largest)


@dataclass(frozen=True)
class Converter:
    """Reads rows of a source as stored samples."""

    source: Source
    example: Tensor
    ranges: PixelRange | None
    """None leaves the numbers as they are."""

    def __call__(self, rows: Tensor) -> Tensor:
        stored = np.empty((len(rows), *self.example.shape[1:]), self.example.numpy().dtype)
        step = _rows_at_once(self.source)
        for start in range(0, len(rows), step):
            batch = self.source[rows.numpy()[start : start + step]]
            if batch.shape[1:] != stored.shape[1:]:
                batch = channels_first("the input", batch)
            if (scale := self.ranges) is not None:
                batch = scale.to_bytes(batch) if stored.dtype == np.uint8 else scale.to_unit(batch)
            stored[start : start + step] = batch
        return torch.from_numpy(stored)


def has_shape(source: Source, format: SampleFormat) -> bool:
    """Whether the samples have the stored shape, as they are or with their channels first."""
    empty, wanted = np.empty((0, *source.shape[1:])), format.example.shape[1:]
    try:
        return empty.shape[1:] == wanted or channels_first("", empty).shape[1:] == wanted
    except InputError:
        return False


def _range_for(key: str, source: Source, values: Scan, format: SampleFormat) -> PixelRange | None:
    """The range by which a source is scaled to the format, or None if its numbers stay."""
    span, stored = values.span, format.example.dtype
    if stored == torch.uint8 or format.scaled:
        if source.dtype == np.uint8:
            return PixelRange(0, 255) if format.scaled else None
        if format.revision == 1 and source.dtype.kind != "f" and 255 in values.exact_at:
            return None
        known = format.ranges.get(kind_of(source.dtype))
        if known is None and source.dtype.kind in "fc" and usual(span).black < 0:
            raise InputError(
                f"the values of {key} range from {span}, but the model learned from images: give "
                "them in the range 0 to 1 or 0 to 255, without standardizing them"
            )
        return choose(key, span, known)
    if source.dtype.kind in "fc" and not (stored.is_floating_point or stored.is_complex):
        if any((chunk != chunk.round()).any() for _, chunk in chunks(source)):
            raise InputError(f"{key} holds fractions, but the model learned from {format}")
    elif source.dtype.kind == "c" and not stored.is_complex:
        raise InputError(f"{key} holds complex numbers, but the model learned from {format}")
    if not (stored.is_floating_point or stored.is_complex or stored == torch.bool):
        if span.black < torch.iinfo(stored).min or span.white > torch.iinfo(stored).max:
            raise InputError(f"the values of {key} range from {span}, which {stored} cannot hold")
    elif format.largest:
        ratio = max(-span.black, span.white) / format.largest
        if ratio and not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
            notify(
                f"the values of {key} range from {span}, but the model learned from values of up "
                f"to {format.largest:.6g}: they are not scaled, so check that the units are the "
                "same"
            )
    return None


def convert(
    sources: Mapping[str, Source],
    like: SampleFormat | None,
    needs: ModelNeeds,
    *,
    from_file: bool = False,
    values: Mapping[str, Scan] | None = None,
) -> tuple[list[Converter], SampleFormat]:
    """A converter for each source, and the format of the samples that they give.

    The format is `like`, or else the first source decides it. `values` spares the scan of sources
    that have been scanned before.
    """
    found = values or {key: _scan(key, source) for key, source in sources.items()}
    kinds = {key: kind_of(s.dtype) + str(s.dtype == np.uint8) for key, s in sources.items()}
    # The training and test parts share their range, so that they are scaled alike.
    shared = {
        key: functools.reduce(Scan.joined, (found[k] for k in found if kinds[k] == kinds[key]))
        for key in sources
    }
    first_key, first = next(iter(sources.items()))
    format = like or _first_format(first_key, first, shared[first_key], needs, from_file)
    converters = []
    for key, source in sources.items():
        if not has_shape(source, format):
            if like is None:
                raise InputError(
                    f"samples of {first_key} are {first.dtype} {first.shape[1:]}, but those of "
                    f"{key} are {source.dtype} {source.shape[1:]}"
                )
            raise InputError(
                f"{key} is {source.dtype} {source.shape}, but the model learned from {format}"
            )
        if (scale := _range_for(key, source, shared[key], format)) is not None:
            format = format.remembering({kind_of(source.dtype): scale})
        converters.append(Converter(source, format.example, scale))
    return converters, format
