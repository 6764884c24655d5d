"""Which numbers are black and white, in images that are not stored as bytes."""

from typing import NamedTuple

import numpy as np

from cltrain.errors import notify

# The largest values of 8, 10, 12, 14 and 16 bits, after the 1 of floats and of masks.
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
DARK = 32
"""Bytes that are all below this value make nearly black images."""


class Levels(NamedTuple):
    """The values of black and white. It also serves for the lowest and highest value found."""

    black: float
    white: float

    @property
    def is_shallow(self) -> bool:
        """Whether it is 0..1 or 0..255, which the values of any one image give away."""
        return self.black == 0 and self.white in (1, 255)

    def joined(self, other: "Levels") -> "Levels":
        """The range that covers both."""
        return Levels(min(self.black, other.black), max(self.white, other.white))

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
    """The kind of number. All images of one kind in a run share their levels."""
    if dtype.kind == "u" and dtype.itemsize == 2:
        return "16-bit"
    return "float" if dtype.kind == "f" else "integer"


def usual(found: Levels) -> Levels:
    """The narrowest usual range that holds the values found, or else their own range."""
    # Resampling overshoots a little, which must not turn 0..1 into 0..255.
    slack = 0 if found.black.is_integer() and found.white.is_integer() else 0.2
    for white in _USUAL_WHITES:
        margin = slack * white * (white <= 255 and found.white > white / 2)
        if -margin <= found.black and found.white <= white + margin:
            return Levels(0.0, float(white))
    return Levels(min(found.black, 0.0), max(found.white, 1.0))


def choose(what: str, found: Levels, known: Levels | None) -> Levels:
    """The levels for images whose values span `found`: the run's `known` ones, if it has any.

    A notice names any range that is a guess, and any values that do not suit the known range.
    """
    levels = known or usual(found)
    if found.black < levels.black or found.white > levels.white:
        notify(f"the values of {what} range from {found}, and are clipped to the range {levels}")
    elif known and found.white - known.black < (known.white - known.black) / 255:
        notify(
            f"the values of {what} range from {found}, which is black in the range of the run's "
            f"images, {known}: give them in that range, or as 8-bit images"
        )
    elif not (known or levels.is_shallow or levels == (0, 65535)):
        notify(
            f"the values of {what} range from {found}, so the range {levels} is taken as black to "
            "white. For another range, convert them to 8-bit images"
        )
    return levels
