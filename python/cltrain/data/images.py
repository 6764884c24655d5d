"""Decoding image files of any size and mode into uint8 arrays of one shape."""

import contextlib
import statistics
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cltrain.config import limits
from cltrain.errors import InputError

Shape = tuple[int, ...]
"""Channels, height and width."""
Header = tuple[bool, int, int]
"""Whether it has colour, its height and its width."""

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
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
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


def header_of(image: Image.Image) -> Header:
    """What an image's header says, which can be read without decoding its pixels."""
    colour = Image.getmodebase(image.mode) != "L"
    if image.mode == "P" and image.palette and image.palette.mode == "RGB":
        entries = np.frombuffer(image.palette.getdata()[1], np.uint8)
        colour = bool(len(entries) % 3 or np.ptp(entries.reshape(-1, 3), axis=1).any())
    return colour, image.height, image.width


def headers(paths: Iterable[str]) -> list[Header]:
    """The header of each image file."""

    def read(path: str) -> Header:
        with _opened(path) as image:
            return header_of(image)

    with _under_our_limit():
        return list(map(read, paths))


def common_shape(found: Sequence[Header], image_size: int | None) -> Shape:
    """The shape in which to store images: their own if it is small and shared, or a square."""
    channels, most = 3 if any(colour for colour, _, _ in found) else 1, image_size or _USUAL_SIDE
    sizes = {(height, width) for _, height, width in found}
    if len(sizes) == 1 and max(next(iter(sizes))) <= most:
        return channels, *sizes.pop()
    side = min(most, statistics.median_low(min(height, width) for _, height, width in found))
    return channels, side, side


def conformed(image: Image.Image, shape: Shape) -> np.ndarray:
    """The image as CHW bytes: upright, white where transparent, scaled and cropped to the shape."""
    channels, height, width = shape
    image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes at a fraction
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, dtype=np.float64)
        # Only 16-bit integers have a range of their own.
        wide = image.mode.startswith("I;16") or values.max() > 255
        scale = 1 / 257 if wide else 255 if image.mode == "F" and values.max() <= 1 else 1
        image = Image.fromarray((scale * values).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def check_takes_images(example: Tensor) -> Shape:
    """The shape of a model's stored samples. It raises if image files cannot be given that form."""
    if example.dtype != torch.uint8 or example.dim() != 4 or example.shape[1] not in (1, 3):
        raise InputError(
            f"the model learned from {example.dtype} samples of {tuple(example.shape[1:])}, so it "
            "takes arrays like those, and no image files"
        )
    return tuple(example.shape[1:])


@dataclass(frozen=True)
class FileReader:
    """Decodes the image files at the given rows into one batch."""

    paths: Sequence[str]
    shape: Shape

    def __call__(self, rows: Tensor) -> Tensor:
        """The images at those rows, as uint8 NCHW."""
        batch = np.empty((len(rows), *self.shape), np.uint8)

        def read(place: int, row: int) -> None:
            with _opened(self.paths[row]) as image:
                batch[place] = conformed(image, self.shape)

        with _under_our_limit(), ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(read, range(len(rows)), rows.tolist()))
        return torch.from_numpy(batch)
