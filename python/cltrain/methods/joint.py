import copy
import functools
import operator
from typing import Any

import torch

from cltrain.data.samples import Samples, Streamed
from cltrain.data.tasks import Task
from cltrain.strategy.base import Setting, Strategy


class Joint(Strategy):
    """The upper bound: at each task, start again from the first weights, on all data so far."""

    def __init__(self, setting: Setting, options: Any) -> None:
        super().__init__(setting, options)
        self.first_weights = copy.deepcopy(self.model.state_dict())

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        super().make_room(sizes, tasks, optimizer)
        for name, now in self.model.state_dict().items():
            if (
                isinstance(now, torch.Tensor)
                and now.shape != (old := self.first_weights[name]).shape
            ):
                self.first_weights[name] = torch.cat([old, now[len(old) :]])

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.model.load_state_dict(self.first_weights)
        optimizer.state.clear()
        super().begin_task(task, optimizer)

    def training_samples(self, task: Task) -> Samples:
        parts = [own.train for own in task.so_far()]
        streamed = any(isinstance(part, Streamed) for part in parts)
        return functools.reduce(operator.add, parts) if streamed else Samples.joined(parts)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_weights": self.first_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.first_weights = state["first_weights"]
