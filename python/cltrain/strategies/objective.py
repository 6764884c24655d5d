"""An objective is a list of terms, each a divergence between the model's outputs and a target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


Source = Callable[[Batch], Batch | None]
"""Draws a term's batch, given the step's new samples. None where it has nothing yet."""


def new_samples(batch: Batch) -> Batch:
    return batch


class Term(Protocol):
    @property
    def source(self) -> Source:
        """Terms with the same source share one draw and one forward pass."""

    def __call__(self, batch: Batch, logits: Tensor) -> Tensor: ...


class Potential(Protocol):
    def divergence(self, targets: Tensor, logits: Tensor) -> Tensor:
        """The potential's Bregman divergence D(target, output), averaged over the batch."""


class NegativeEntropy:
    """Φ = Σ p log p. From a label, its divergence is the cross-entropy."""

    def divergence(self, targets: Tensor, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)


class SquaredNorm:
    """Φ = ‖·‖² over the number of classes. Its divergence is the mean squared error."""

    def divergence(self, targets: Tensor, logits: Tensor) -> Tensor:
        return F.mse_loss(logits, targets)


@dataclass(frozen=True)
class OutputTerm:
    potential: Potential
    source: Source
    weight: float = 1.0

    def __call__(self, batch: Batch, logits: Tensor) -> Tensor:
        divergence = self.potential.divergence(batch.targets, logits)
        return divergence if self.weight == 1 else self.weight * divergence
