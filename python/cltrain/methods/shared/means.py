"""Classifying by the nearest class mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.strategy.base import Strategy, StrategyContext


class MeanClassifier(Strategy):
    """Classifies by the cosine with `means`, which a subclass sets at the end of each task."""

    has_class_state = True

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.means = torch.empty(0, self.network.feature_width(), device=self.device)

    def vertices(self) -> Tensor:
        return self.means

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means = state["means"]


def class_sums(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, the sum of its normalised features."""
    return plain_class_sums(F.normalize(features), labels, classes)


def plain_class_sums(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, the sum of its features as they are."""
    sums = features.new_zeros(classes, features.shape[1])
    # Unlike `index_add_`, this adds in a fixed order on a GPU.
    return sums.index_put_((labels,), features, accumulate=True)


def mean_directions(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, the mean of its normalised features, as a unit vector."""
    return F.normalize(class_sums(features, labels, classes))
