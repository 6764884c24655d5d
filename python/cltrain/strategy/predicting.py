"""Choosing each sample's class, among each of several sets of classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

import clkernels as ck

Classes = Sequence[int]
"""Class numbers in rising order. They are a `range` if they have no gaps."""

COSINE_SCALE = 20.0
"""Cosines are multiplied by this before a softmax, so that a lead of 0.1 is odds of 7 to 1."""


def best_within(scores: Tensor, allowed: Sequence[Classes]) -> list[Tensor]:
    """The class with the highest score."""
    indices = [_as_index(classes, scores.device) for classes in allowed]
    return [_class_at(scores[:, index].argmax(1), index) for index in indices]


def nearest_within(features: Tensor, vertices: Tensor, allowed: Sequence[Classes]) -> list[Tensor]:
    """The class whose vertex has the highest cosine with the features."""
    indices = [_as_index(classes, features.device) for classes in allowed]
    return [_class_at(ck.etf_classify(features, vertices[index]), index) for index in indices]


def mask_of(classes: Classes, count: int, device: torch.device) -> Tensor:
    """For each of the first `count` classes, whether it is one of those."""
    mask = torch.zeros(count, dtype=torch.bool)
    mask[_as_index(classes, mask.device)] = True
    return mask.to(device)


def _as_index(classes: Classes, device: torch.device) -> slice | Tensor:
    if isinstance(classes, range):
        return slice(classes.start, classes.stop)
    return torch.tensor(classes, device=device)


def _class_at(places: Tensor, index: slice | Tensor) -> Tensor:
    return places + index.start if isinstance(index, slice) else index[places]
