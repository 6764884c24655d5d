"""Second moments of a stream of rows."""

import torch
from torch import Tensor

from clkernels.ops.linear import product

# The matrix is symmetric, so only its blocks on and above the diagonal are computed.
_BLOCK = 192
# Small batches wait for each other: a product is bound by memory unless it is about this deep.
_DEPTH = 1024
# Mirrored this many rows at a time, which stay in the cache.
_STRIP = 64


class SecondMoments:
    """Σ share·r rᵀ. Where `total` is one wider than the rows, each has a 1 appended."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self.waiting: list[Tensor] = []
        self.share = 1.0

    def add(self, rows: Tensor, share: float = 1.0) -> None:
        if share != self.share or (self.waiting and self.waiting[0].shape[1] != rows.shape[1]):
            self._add_waiting()
        self.waiting.append(rows)
        self.share = share
        if sum(len(part) for part in self.waiting) >= _DEPTH:
            self._add_waiting()

    @torch.no_grad()
    def _add_waiting(self) -> None:
        if not self.waiting:
            return
        rows = torch.cat(self.waiting) if len(self.waiting) > 1 else self.waiting[0]
        self.waiting, width = [], rows.shape[1]
        # A GPU wants few launches, and eight blocks save most of what there is to save.
        block = max(_BLOCK if rows.is_cpu else 4 * _BLOCK, width // 128 * 16)
        for start in range(0, width, block):
            left = rows[:, start : start + block]
            part = self.total[start : start + left.shape[1], start:width]
            product(left.T, rows[:, start:], part, part, self.share)
        if len(self.total) > width:
            self.total[:width, width].add_(rows.sum(0), alpha=self.share)
            self.total[width, width] += self.share * len(rows)

    @torch.inference_mode(False)
    def mean(self, count: int) -> Tensor:
        """Ends the stream."""
        self._add_waiting()
        total = self.total
        for start in range(0, len(total), _STRIP):
            stop = start + _STRIP
            strip = total[start:stop, start:].div_(count)
            total[stop:, start:stop] = strip[:, _STRIP:].T
            corner = strip[:, :_STRIP].triu_()
            corner += corner.triu(1).T
        return total
