"""Counting the FLOPs of training, at the cost of watching a few steps."""

import collections
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

import clkernels as ck
from cltrain.strategy.base import overrides
from cltrain.training import lifecycle
from cltrain.training.gpu.graphs import EAGER_FIRST
from cltrain.training.stepper import Stepper


class Compute:
    """Counts all work between tasks, and the first steps of each kind, which stand for the rest.

    A kind is what one CUDA graph would serve, so the counted steps are never replays.
    """

    def __init__(self, stepper: Stepper, *, enabled: bool) -> None:
        self.stepper, self.enabled = stepper, enabled
        self._counter = ck.analysis.FlopCounter()
        self._flops: dict[Hashable, int] = {}
        self._watched: collections.Counter[Hashable] = collections.Counter()

    def counting(self, due: bool = True) -> AbstractContextManager[object]:
        """The context of work that is no step."""
        return self._counter if self.enabled and due else nullcontext()

    def add(self, flops: int) -> None:
        """Counts work that was done elsewhere."""
        self._counter.total += flops

    def forget_kinds(self) -> None:
        """The next steps are watched again, as in a new task."""
        self._watched.clear()

    def beginning_epoch(self, *, counts: bool) -> AbstractContextManager[object]:
        """The context of the method's `begin_epoch`."""
        # Only a method that can be captured promises that its kinds hold for a whole task.
        if lifecycle.capture_blocker(self.stepper.objective) is not None:
            self.forget_kinds()
        return self.counting(counts and overrides(self.stepper.strategy, "begin_epoch"))

    def step(self, step: Callable[..., Tensor], batch: tuple[Tensor, ...]) -> Tensor:
        """Takes the step, and counts it."""
        if not self.enabled:
            return step(*batch)
        kind, counter = (batch[0].shape[0], self.stepper.graph_key()), self._counter
        if self._watched[kind] == EAGER_FIRST:
            counter.total += self._flops[kind]
            return step(*batch)
        before = counter.total
        with counter:
            loss = step(*batch)
        self._flops[kind] = counter.total - before
        self._watched[kind] += 1
        return loss

    def take(self) -> int:
        """What all ranks have counted since the last call. Every rank takes part in it."""
        own, self._counter.total = self._counter.total, 0
        return sum(self.stepper.strategy.ranks.gathered(own))
