from typing import Any

import torch
from torch import Tensor

from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.options import NCMOptions
from cltrain.strategies.base import Setting, Strategy
from cltrain.strategies.exemplars import mean_directions


class NearestClassMean(Strategy):
    """The nearest class mean on frozen features. No sample is stored, and no mean goes stale."""

    options: NCMOptions

    def __init__(self, setting: Setting, options: NCMOptions) -> None:
        super().__init__(setting, options)
        self.means = torch.empty(0, self.network.use_features(), device=self.network.example.device)

    def training_samples(self, task: Task) -> Samples:
        return task.train if task.index == 0 and self.options.train_first else task.train[:0]

    def end_task(self, task: Task) -> None:
        new = mean_directions(self.features(task.train), task.train.labels, task.classes)
        self.means = torch.cat([self.means, new])
        super().end_task(task)

    def vertices(self) -> Tensor:
        return self.means

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.means = state["means"]
