"""Joint training."""

import copy
import functools
import operator
from typing import Any

import torch

from cltrain.data.samples import Samples, Streamed
from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy
from cltrain.strategy.context import StrategyContext


class Joint(Strategy):
    """Training on all data so far, the upper bound.

    At each task it starts again from the first weights.
    """

    name = "joint"
    accepts = ()

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.first_weights = copy.deepcopy(self.model.state_dict())

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        for name, now in self.model.state_dict().items():
            if (
                isinstance(now, torch.Tensor)
                and now.shape != (old := self.first_weights[name]).shape
            ):
                self.first_weights[name] = torch.cat([old, now[len(old) :]])

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.model.load_state_dict(self.first_weights)
        optimizer.state.clear()

    def training_samples(self, task: Task) -> Samples:
        parts = [earlier.train for earlier in task.so_far()]
        streamed = any(isinstance(part, Streamed) for part in parts)
        return functools.reduce(operator.add, parts) if streamed else Samples.joined(parts)

    def state_dict(self) -> dict[str, Any]:
        return {"first_weights": self.first_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_weights = state["first_weights"]
