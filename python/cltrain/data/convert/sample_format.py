"""The format in which a run stores its samples, so that later inputs can be given the same one."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cltrain.errors import notify
from cltrain.options.run import Config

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


LARGE = 100
"""Inputs of a larger magnitude than this make training with the usual learning rates unstable."""


class Needs(NamedTuple):
    """What is known about a run's model before the data is read."""

    is_users: bool = False
    """Whether the user wrote the model, which may then take any input, such as token ids."""
    side: int | None = None
    """The side of the images that a pretrained model takes, before any central crop."""
    interpolation: str = "bicubic"
    stretches: bool = False


@dataclass(frozen=True)
class Form:
    """How inputs become stored samples. The first data set of a run decides it."""

    example: Tensor
    """An empty batch with the shape and dtype of the stored samples."""
    levels: Mapping[str, Levels] = field(default_factory=dict)
    """The values of black and white in deep images, for each kind of number."""
    scaled: tuple[float, float] | None = None
    """For images that are stored as floats in [0, 1], since bytes would round them: the values of
    black and white in the first data set."""
    largest: float | None = None
    """The largest magnitude in the first data set, if its numbers are stored unchanged."""
    revision: int = 3
    """The rules of reading. Revision 1 is that of checkpoints which store no form: it scales each
    deep image file on its own, and scales no array. Such a run keeps it, and so keeps its data.
    Revision 2 takes the second of two columns of a manifest for labels, whatever its heading."""
    interpolation: str = "bicubic"
    """How an image file is brought to the stored size."""
    stretches: bool = False
    """Whether a file of another aspect ratio is stretched to that size, or else cropped."""

    def stored(self) -> dict[str, Any]:
        """Everything but the example, as plain values for a checkpoint."""
        values = vars(self) | {"levels": {kind: tuple(pair) for kind, pair in self.levels.items()}}
        return {name: value for name, value in values.items() if name != "example"}

    @classmethod
    def restored(cls, example: Tensor, stage: Mapping[str, Any]) -> "Form":
        """The form of one of a checkpoint's stages."""
        form = cls(example.cpu(), **stage.get("form", {"revision": 1}))
        levels = {kind: Levels(*pair) for kind, pair in form.levels.items()}
        return dataclasses.replace(form, levels=levels)

    def remembering(self, levels: Mapping[str, Levels]) -> "Form":
        """The form with those levels added that could not be told again from a single image."""
        deep = {kind: pair for kind, pair in levels.items() if not pair.is_shallow}
        return dataclasses.replace(self, levels=deep | dict(self.levels))

    def with_defaults(self, config: Config, needs: Needs) -> Config:
        """The options of a new run, with the defaults that follow from its samples."""
        defaults: dict[str, Any] = {}
        if self.scaled:  # They are those of images that are stored as bytes.
            colour = self.example.shape[1] == 3
            defaults["standardize"] = colour or needs.side is not None
            defaults["augment"] = colour and not config.changes_domain and not config.freeze
        elif needs.is_users:
            if self.example.dtype in (torch.int32, torch.int64):
                defaults["mask_padding"] = True
        elif self.largest and self.example.is_floating_point() and needs.side is None:
            # A permutation would give each column another one's statistics.
            are_vectors = self.example.dim() == 2 and not config.changes_domain
            if are_vectors or not 1 / LARGE <= self.largest <= LARGE:
                defaults["standardize"] = True
        unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
        return dataclasses.replace(config, **unset)

    def __str__(self) -> str:
        return f"{self.example.dtype} samples of {tuple(self.example.shape[1:])}"
