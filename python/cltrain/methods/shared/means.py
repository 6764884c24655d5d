"""Classifying by the nearest class mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.strategy.base import Strategy
from cltrain.strategy.context import StrategyContext


class MeanClassifier(Strategy):
    """Classifies by the cosine with `means`, which a subclass sets at the end of each task."""

    relearns_classes = False

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.means = torch.empty(0, self.network.use_features(), device=self.network.example.device)

    def vertices(self) -> Tensor:
        return self.means

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means = state["means"]


def mean_directions(features: Tensor, labels: Tensor, classes: range) -> Tensor:
    """For each class, the mean of its normalised features, as a unit vector."""
    unit = F.normalize(features)
    return F.normalize(torch.stack([unit[labels == label].sum(0) for label in classes]))
