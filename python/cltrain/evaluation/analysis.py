"""`--analyze`: the forgetting tracker on a strategy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from cltrain.data.augment import Transform
from cltrain.data.tasks import Task
from cltrain.strategy.base import FEATURE_BATCH, Strategy
from cltrain.strategy.terms import Batch


@dataclass(frozen=True)
class _TaskBatches:
    """Reads the task anew each time, so that a changed copy of its samples need not be held."""

    task: Task
    part: str
    transform: Transform

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        batches = getattr(self.task, self.part).batches(FEATURE_BATCH)
        return ((self.transform.plain(inputs), labels) for inputs, labels in batches)


class Analysis:
    """The forgetting tracker on a method's own loss. The `Trainer` tells it of each task."""

    def __init__(self, strategy: Strategy, every: int, seed: int) -> None:
        self.transform = strategy.transform

        def loss(inputs: Tensor, labels: Tensor, task: int) -> Tensor:
            return strategy.task_loss(strategy.forward(Batch.unlabelled(inputs)), labels)

        generator = torch.Generator().manual_seed(seed)
        self.tracker = ck.analysis.ForgettingTracker(
            strategy.context.whole, loss, every=every, generator=generator
        )

    def end_task(self, task: Task) -> None:
        self.tracker.end_task(*self._batches(task))

    def load_state_dict(self, state: dict[str, Any], learned: list[Task]) -> None:
        self.tracker.load_state_dict(state, list(map(self._batches, learned)))

    def _batches(self, task: Task) -> tuple[_TaskBatches, _TaskBatches]:
        return _TaskBatches(task, "train", self.transform), _TaskBatches(
            task, "test", self.transform
        )

    def report(self) -> dict[str, Any]:
        return _as_json(self.tracker.report())


def _as_json(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return value if value is not None and math.isfinite(value) else None
