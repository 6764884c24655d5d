"""A random part of the samples that pass by."""

import bisect
import random
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch

from clkernels import distributed
from clkernels.integrations import collating

Entry = tuple[float, int, Any]
"""A random draw, a number of samples, and the piece of a batch that holds them."""


class BatchMemory:
    """Holds the samples that drew the least random numbers, on the CPU.

    Args:
        samples: the most to hold. A batch that cannot be taken apart is held even if it is larger.
    """

    def __init__(self, samples: int, entries: Iterable[Entry] = ()) -> None:
        self.samples, self.size = samples, 0
        self.held: list[Entry] = []
        """In the order of the draws."""
        for entry in entries:
            self._insert(entry)

    def offer(self, batch: Any, draws: random.Random) -> None:
        if not self.samples:
            return
        pieces = collating.pieces_of(batch)
        for number, size in enumerate(pieces.sizes):
            draw = draws.random()
            if self.size + size <= self.samples or not self.held or draw < self.held[-1][0]:
                piece = collating.copied_to(pieces.make(number), torch.device("cpu"))
                self._insert((draw, size, piece))

    def share(self, group: distributed.Group) -> None:
        """Afterwards every rank holds the least draws of all."""
        ranks = distributed.gathered(self.held, group)
        merged = BatchMemory(self.samples, {e[0]: e for held in ranks for e in held}.values())
        self.held, self.size = merged.held, merged.size

    def batches(self, batch_size: int, pad_token: int) -> list[Any]:
        """All that it holds, collated anew."""
        return [
            collating.joined(alike[start : start + batch_size], pad_token)
            if alike[1:]
            else alike[0]
            for alike in by_form(self.held)
            for start in range(0, len(alike), batch_size)
        ]

    def _insert(self, entry: Entry) -> None:
        bisect.insort(self.held, entry, key=itemgetter(0))
        self.size += entry[1]
        while self.size > self.samples and len(self.held) > bool(self.samples):
            self.size -= self.held.pop()[1]


def by_form(entries: Iterable[Entry]) -> list[list[Any]]:
    """The pieces, in lists of those that can be joined."""
    forms: dict[object, list[Any]] = {}
    for _, _, piece in entries:
        forms.setdefault(collating.form_of(piece) or object(), []).append(piece)
    return list(forms.values())
