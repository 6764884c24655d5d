"""Decoding image files of any size and mode into arrays of one shape."""

import contextlib
import math
import statistics
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from cltrain.data.convert.sample_format import ModelNeeds, PixelRange, SampleFormat, choose, kind_of
from cltrain.errors import InputError, notify
from cltrain.options import limits

Shape = tuple[int, ...]
"""Channels, height and width."""

# HEIC is listed so that such a file is refused by name, and not passed over.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif .heic".split()  # noqa: SIM905
)
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
_USUAL_SIDE = 224
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, struct.error)


def is_image(path: Path) -> bool:
    """Whether the name is that of an image file which is not hidden."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    Image.init()
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        # Given a path, Pillow maps a plain grey TIFF into memory, and scrambles it if it is turned.
        with open(path, "rb") as file, Image.open(file, formats=formats) as image:
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more pixels than the limit of {limits.PIXELS:,}") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except _DAMAGED as error:
        cause = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise InputError(f"{path} is damaged, or is no image: {cause}") from error


@contextlib.contextmanager
def _under_our_limit() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        yield


class Header(NamedTuple):
    """What must be known of every image before their common format can be chosen."""

    colour: bool
    height: int
    width: int
    kind: str | None = None
    """The kind of number, if the image is deeper than 8 bits."""
    span: PixelRange | None = None
    """The lowest and highest value of such an image."""


def header_of(image: Image.Image) -> Header:
    """The header of the image when it is upright. Only a deep image must be decoded for it."""
    colour = Image.getmodebase(image.mode) != "L"
    if image.mode == "P" and image.palette and image.palette.mode == "RGB":
        entries = np.frombuffer(image.palette.getdata()[1], np.uint8)
        colour = bool(len(entries) % 3 or np.ptp(entries.reshape(-1, 3), axis=1).any())
    width, height = image.size
    # Pillow turns a TIFF by itself. Orientations from 5 on swap the sides.
    if width != height and image.format != "TIFF":
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = (height, width) if turned else (width, height)
    if not _is_deep(image):
        return Header(colour, height, width)
    values = np.asarray(image)
    span = PixelRange(float(values.min()), float(values.max()))
    if not all(map(math.isfinite, span)):
        raise InputError("the pixels of an image hold NaN or infinity")
    return Header(colour, height, width, kind_of(values.dtype), span)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def has_colour(image: Image.Image) -> bool:
    """Whether any pixel has a colour. A grey picture is often saved as RGB."""
    return header_of(image).colour and np.ptp(np.asarray(image.convert("RGB")), axis=2).max() > 8


def file_has_colour(path: str) -> bool:
    """Whether any pixel of the file has a colour."""
    with _under_our_limit(), _opened(path) as image:
        return has_colour(image)


def headers(paths: Iterable[str]) -> list[Header]:
    """The header of each image file."""

    def read(path: str) -> Header:
        with _opened(path) as image:
            return header_of(image)

    with _under_our_limit():
        return list(map(read, paths))


@dataclass(frozen=True)
class Decoder:
    """Turns a PIL image into a stored sample."""

    shape: Shape
    ranges: Mapping[str, PixelRange]
    """For deep images. One of a kind that is not listed is scaled by its own values."""
    as_floats: bool = False
    interpolation: str = "bicubic"
    stretches: bool = False

    def __call__(self, image: Image.Image) -> np.ndarray:
        """The image as CHW: upright, white where transparent, scaled and cropped to the shape."""
        channels, height, width = self.shape
        image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes at a fraction
        image = ImageOps.exif_transpose(image) or image
        if _is_deep(image):
            values = np.asarray(image)
            scale = self.ranges.get(kind_of(values.dtype)) or _own_range(image, values)
            image = Image.fromarray(scale.to_bytes(values))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            resize: Any = Image.Image.resize if self.stretches else ImageOps.fit
            image = resize(image, (width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
        return pixels / np.float32(255) if self.as_floats else pixels


def _own_range(image: Image.Image, values: np.ndarray) -> PixelRange:
    """The rule of `SampleFormat.revision` 1, which looks at one image at a time."""
    if image.mode.startswith("I;16") or values.max() > 255:
        return PixelRange(0, 65535)
    return PixelRange(0, 1 if image.mode == "F" and values.max() <= 1 else 255)


def decoder_for(
    found: Sequence[Header], like: SampleFormat | None, needs: ModelNeeds | None = None
) -> tuple[Decoder, SampleFormat]:
    """The decoder for images with these headers, and the format that it gives them."""
    needs = needs or ModelNeeds()
    format = like or SampleFormat(
        torch.empty(0, *_common_shape(found, needs), dtype=torch.uint8),
        interpolation=needs.interpolation,
        stretches=needs.stretches,
    )
    example = format.example
    is_image = example.dtype == torch.uint8 or format.scaled
    if not is_image or example.dim() != 4 or example.shape[1] not in (1, 3):
        raise InputError(
            f"the model learned from {format}, so it takes arrays like those, and no image files"
        )
    spans: dict[str, PixelRange] = {}
    for *_, kind, span in found:
        if kind and span and format.revision > 1:
            spans[kind] = span.joined(spans.get(kind, span))
    scales = {
        kind: choose(f"the {kind} images", span, format.ranges.get(kind))
        for kind, span in spans.items()
    }
    shape, as_floats = tuple(example.shape[1:]), bool(format.scaled)
    decoder = Decoder(shape, scales, as_floats, format.interpolation, format.stretches)
    return decoder, format.remembering(scales)


def _common_shape(found: Sequence[Header], needs: ModelNeeds) -> Shape:
    """The images' own shape if they share it and the model takes as much, or else a square."""
    channels = 3 if any(header.colour for header in found) else 1
    most = needs.side or needs.image_size or _USUAL_SIDE
    sizes = {(header.height, header.width) for header in found}
    if len(sizes) == 1 and max(next(iter(sizes))) <= most:
        return channels, *sizes.pop()
    side = statistics.median_low(min(header.height, header.width) for header in found)
    if side > most and needs.is_users and not needs.image_size:
        notify(
            f"images of {side} pixels a side are scaled to {most}: --image-size sets another size"
        )
    return channels, min(most, side), min(most, side)


@dataclass(frozen=True)
class FileReader:
    """Decodes the image files at the given rows into one batch."""

    paths: Sequence[str]
    decoder: Decoder

    def __call__(self, rows: Tensor) -> Tensor:
        """The images at those rows, as NCHW."""
        batch = np.empty((len(rows), *self.decoder.shape), "f4" if self.decoder.as_floats else "u1")

        def read(place: int, row: int) -> None:
            with _opened(self.paths[row]) as image:
                batch[place] = self.decoder(image)

        with _under_our_limit(), ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(read, range(len(rows)), rows.tolist()))
        return torch.from_numpy(batch)
