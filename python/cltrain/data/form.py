"""The form in which a run stores its samples, so that later inputs can be given the same one."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cltrain.config.options import Config
from cltrain.data.levels import Levels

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
