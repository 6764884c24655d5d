"""Classifying by the nearest class mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.strategy.base import Setting, Strategy


class MeanClassifier(Strategy):
    """A subclass sets `means` at the end of each task."""

    def __init__(self, setting: Setting, options: Any) -> None:
        super().__init__(setting, options)
        self.means = torch.empty(0, self.network.use_features(), device=self.network.example.device)

    def vertices(self) -> Tensor:
        return self.means

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.means = state["means"]


def mean_directions(features: Tensor, labels: Tensor, classes: range) -> Tensor:
    """For each class, the mean of its normalised features, as a unit vector."""
    unit = F.normalize(features)
    return F.normalize(torch.stack([unit[labels == label].sum(0) for label in classes]))
