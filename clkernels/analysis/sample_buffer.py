"""The random part of a task's samples on which the tracker measures gradients."""

import itertools
from typing import Any

import torch
from torch import Tensor

from clkernels.curvature.batches import Batch, cloned


class SampleBuffer:
    """A uniform sample of a stream of batches: the samples that drew the least random numbers."""

    def __init__(self, batches: int, batch_size: int, generator: torch.Generator) -> None:
        self.size, self.batch_size, self.generator = batches * batch_size, batch_size, generator
        self.held: list[tuple[Tensor, Batch]] = []
        """The draws and the samples of each piece. Batches of different shapes stay apart."""

    def offer(self, batch: Batch) -> None:
        device = self.generator.device
        draws = torch.rand(batch.size or 1, generator=self.generator, device=device).cpu()
        if self.held and _stackable(self.held[-1][1], batch):
            earlier_draws, earlier = self.held.pop()
            content = tuple(map(torch.cat, zip(earlier.content, batch.content, strict=True)))
            draws = torch.cat([earlier_draws, draws])
            batch = Batch(content, len(draws))
        pieces, self.held = [*self.held, (draws, batch._replace(content=cloned(batch.content)))], []
        ranks = torch.cat([draws for draws, _ in pieces]).argsort(stable=True).argsort()
        parts = ranks.split([len(draws) for draws, _ in pieces])
        for (draws, piece), part in zip(pieces, parts, strict=True):
            if len(rows := part.argsort()[: int((part < self.size).sum())]):
                self.held.append((draws[rows], piece.select(rows) if piece.size else piece))

    def batches(self) -> list[Any]:
        """Of nearly one size. Each is a pair (inputs, labels), or else a list of pieces."""
        total = sum(len(draws) for draws, _ in self.held)
        count = -(-total // self.batch_size)
        if len(self.held) == 1 and _stackable(only := self.held[0][1], only):
            return list(zip(*(part.tensor_split(count) for part in only.content), strict=True))
        order = torch.cat([draws for draws, _ in self.held]).argsort(stable=True)
        starts = [0, *itertools.accumulate(len(draws) for draws, _ in self.held)]
        spans = list(zip(self.held, itertools.pairwise(starts), strict=True))
        return [
            [
                piece.select(rows - start).content if piece.size else piece.content
                for (_, piece), (start, stop) in spans
                if len(rows := chosen[(chosen >= start) & (chosen < stop)])
            ]
            for chosen in order.tensor_split(count)
        ]


def _stackable(first: Batch, second: Batch) -> bool:
    def form(batch: Batch) -> list[torch.Size] | None:
        parts = batch.content
        plain = type(parts) is tuple and all(isinstance(part, Tensor) for part in parts)
        rows = plain and all(part.shape[:1] == (batch.size,) for part in parts)
        return [part.shape[1:] for part in parts] if rows else None

    return form(first) is not None and form(first) == form(second)
