import copy
from typing import Any

import torch

from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.strategies.base import Strategy


class Joint(Strategy):
    """The upper bound: at each task, start again from the first weights, on all data so far."""

    first_weights: dict[str, Any]
    samples: Samples

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if task.index == 0:
            self.first_weights, self.samples = copy.deepcopy(self.model.state_dict()), task.train
        else:
            self.samples += task.train
            self.model.load_state_dict(self.first_weights)
            optimizer.state.clear()
        super().begin_task(task, optimizer)

    def training_samples(self, task: Task) -> Samples:
        return self.samples

    def state_dict(self) -> dict[str, Any]:
        own = {
            "first_weights": self.first_weights,
            "samples": {"inputs": self.samples.inputs, "labels": self.samples.labels},
        }
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.first_weights, self.samples = state["first_weights"], Samples(**state["samples"])
