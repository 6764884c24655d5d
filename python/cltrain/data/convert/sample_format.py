"""The format in which a run stores its samples, so that later inputs can be given the same one."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cltrain.data.convert.tokens import Tokenizer
from cltrain.errors import notify

# The largest values of 8, 10, 12, 14 and 16 bits, after the 1 of floats and of masks.
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
DARK = 32
"""Bytes that are all below this value make nearly black images."""
LARGE = 100
"""Inputs of a larger magnitude than this make training with the usual learning rates unstable."""


class PixelRange(NamedTuple):
    """The values of black and white. It also serves for the lowest and highest value found."""

    black: float
    white: float

    @property
    def is_shallow(self) -> bool:
        """Whether it is 0 to 1 or 0 to 255, which can be told from any single image."""
        return self.black == 0 and self.white in (1, 255)

    def joined(self, other: "PixelRange") -> "PixelRange":
        """The range that covers both."""
        return PixelRange(min(self.black, other.black), max(self.white, other.white))

    def to_unit(self, values: np.ndarray) -> np.ndarray:
        """The values as fp64 in [0, 1]."""
        unit = values.astype(np.float64)
        unit -= self.black
        unit /= self.white - self.black
        return unit.clip(0, 1, out=unit)

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """The values as the nearest of 256 shades."""
        shades = self.to_unit(values)
        shades *= 255
        return shades.round(out=shades).astype(np.uint8)

    def __str__(self) -> str:
        return f"{self.black:.8g} to {self.white:.8g}"


def kind_of(dtype: np.dtype) -> str:
    """The kind of number. All images of one kind in a run share their range."""
    if dtype.kind == "u" and dtype.itemsize == 2:
        return "16-bit"
    return "float" if dtype.kind == "f" else "integer"


def usual(found: PixelRange) -> PixelRange:
    """The narrowest usual range that holds the values found, or else their own range."""
    # Resampling overshoots a little, which must not turn 0..1 into 0..255.
    slack = 0 if found.black.is_integer() and found.white.is_integer() else 0.2
    for white in _USUAL_WHITES:
        margin = slack * white if white <= 255 and found.white > white / 2 else 0
        if -margin <= found.black and found.white <= white + margin:
            return PixelRange(0.0, float(white))
    return PixelRange(min(found.black, 0.0), max(found.white, 1.0))


def choose(what: str, found: PixelRange, known: PixelRange | None) -> PixelRange:
    """The range for images whose values span `found`: the run's `known` one, if it has one.

    A notice names any range that is a guess, and any values that do not suit the known range.
    """
    chosen = known or usual(found)
    if found.black < chosen.black or found.white > chosen.white:
        notify(f"the values of {what} range from {found}, and are clipped to the range {chosen}")
    elif known and found.white - known.black < (known.white - known.black) / 255:
        notify(
            f"the values of {what} range from {found}, which is black in the range of the run's "
            f"images, {known}: give them in that range, or as 8-bit images"
        )
    elif not (known or chosen.is_shallow or chosen == (0, 65535)):
        notify(
            f"the values of {what} range from {found}, so the range {chosen} is taken as black to "
            "white. For another range, convert them to 8-bit images"
        )
    return chosen


class ModelNeeds(NamedTuple):
    """What is known about a run's model before the data is read."""

    is_users: bool = False
    """Whether the user wrote the model, which may then take any input, such as token ids."""
    side: int | None = None
    """The side of the images that a pretrained model takes, before any central crop."""
    interpolation: str = "bicubic"
    stretches: bool = False
    image_size: int | None = None
    """The side that the user has asked for."""
    tokenizer: Tokenizer | None = None
    """That of a model which reads texts."""


@dataclass(frozen=True)
class SampleFormat:
    """How inputs become stored samples. The first data set of a run decides it."""

    example: Tensor
    """An empty batch with the shape and dtype of the stored samples."""
    ranges: Mapping[str, PixelRange] = field(default_factory=dict)
    """The values of black and white in deep images, for each kind of number."""
    scaled: tuple[float, float] | None = None
    """For images that are stored as floats in [0, 1], since bytes would round them: the values of
    black and white in the first data set."""
    largest: float | None = None
    """The largest magnitude in the first data set, if its numbers are stored unchanged."""
    revision: int = 4
    """The rules of reading. Revision 1 is that of checkpoints which store no format: it scales each
    deep image file on its own, and scales no array. Such a run keeps it, and so keeps its data.
    Revision 2 takes the second of two columns of a manifest for labels, whatever its heading.
    Revision 3 follows no column of a split but split, takes nan for a class, and takes no mirrored
    image for a copy."""
    interpolation: str = "bicubic"
    """How an image file is brought to the stored size."""
    stretches: bool = False
    """Whether a file of another aspect ratio is stretched to that size, or else cropped."""
    tokenizer: Tokenizer | None = None
    """If the samples are texts, what makes their token ids."""
    whole_files: bool = False
    """Whether each text of the first data set was a file of its own."""

    def stored(self) -> dict[str, Any]:
        """Everything but the example, as plain values for a checkpoint."""
        values = {
            name: own for name, own in vars(self).items() if name not in ("example", "ranges")
        }
        return values | {"levels": {kind: tuple(pair) for kind, pair in self.ranges.items()}}

    @classmethod
    def restored(cls, example: Tensor, stage: Mapping[str, Any]) -> "SampleFormat":
        """The format of one of a checkpoint's stages."""
        values = dict(stage.get("form", {"revision": 1}))
        ranges = {kind: PixelRange(*pair) for kind, pair in values.pop("levels", {}).items()}
        return cls(example.cpu(), ranges, **values)

    def remembering(self, ranges: Mapping[str, PixelRange]) -> "SampleFormat":
        """The format, with those of the ranges that a single image would not give away."""
        deep = {kind: pair for kind, pair in ranges.items() if not pair.is_shallow}
        return dataclasses.replace(self, ranges=deep | dict(self.ranges))

    def __str__(self) -> str:
        if self.tokenizer is not None:
            return "texts"
        return f"{self.example.dtype} samples of {tuple(self.example.shape[1:])}"
