"""A random part of a stream of batches, whatever their form."""

import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from clkernels import distributed
from clkernels.curvature.batches import map_parts, tensors_of


class BatchMemory:
    """Holds the batches that drew the least random numbers, on the CPU and alike on every rank.

    Batches stay whole, because only their collator knows how to pad and join samples.

    Args:
        samples: the most to hold. One batch is held even if it is larger.
    """

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.held: list[tuple[float, Any]] = []
        """Each batch after its draw, in the order of the draws."""

    @property
    def batches(self) -> list[Any]:
        return [batch for _, batch in self.held]

    def add(self, batches: Iterable[Any], draws: random.Random, group: distributed.Group) -> None:
        """Offers each rank's own batches."""
        new: list[tuple[float, Any]] = []
        limit = 1.0
        for batch in batches:
            if (draw := draws.random()) < limit:
                offered = [*new, (draw, copied_to(batch, torch.device("cpu")))]
                new = self._least(offered)
                if len(new) < len(offered):
                    limit = sorted(draw for draw, _ in offered)[len(new)]
        ranks = distributed.gathered(new, group)
        self.held = self._least(self.held + [entry for entries in ranks for entry in entries])

    def _least(self, entries: list[tuple[float, Any]]) -> list[tuple[float, Any]]:
        entries, samples = sorted(entries, key=lambda entry: entry[0]), 0
        for place, (_, batch) in enumerate(entries):
            samples += _size(batch)
            if place and samples > self.samples:
                return entries[:place]
        return entries


def copied_to(batch: Any, device: torch.device) -> Any:
    """A copy that a training step may change in place."""
    return map_parts(
        lambda part: part.detach().to(device, copy=True) if isinstance(part, Tensor) else part,
        batch,
    )


def _size(batch: Any) -> int:
    for tensor in tensors_of(batch):
        if tensor.dim():
            return len(tensor)
    raise TypeError(
        f"a {type(batch).__name__} cannot be stored as a batch: give tensors with a row for each "
        "sample, alone or in tuples, lists and mappings"
    )
