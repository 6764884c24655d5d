"""An objective is a list of terms, each a divergence between the model's outputs and a target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.models.network import Outputs


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    targets: Tensor
    """What an `OutputTerm` compares with: the labels again, or stored logits."""
    teacher: Outputs | None = None
    """What the last task's network makes of these inputs."""
    queries: Tensor | None = None
    """What a prompt method's frozen network makes of them."""

    @staticmethod
    def joined(batches: list["Batch"]) -> "Batch":
        """As one batch, whose targets are its labels."""
        labels = torch.cat([batch.labels for batch in batches])
        return Batch(torch.cat([batch.inputs for batch in batches]), labels, labels)


Source = Callable[[Batch], Batch | None]
"""Draws a term's batch, given the step's new samples. None where it has nothing yet."""


def new_samples(batch: Batch) -> Batch:
    return batch


def all_samples(batch: Batch) -> Batch:
    """Stands for everything that the other terms draw, new and replayed, with no further pass."""
    return batch


class Term(Protocol):
    @property
    def source(self) -> Source:
        """Terms with the same source share one draw and one forward pass."""

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor: ...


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

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        divergence = self.potential.divergence(batch.targets, outputs.logits)
        return divergence if self.weight == 1 else self.weight * divergence


@dataclass(frozen=True)
class OwnHead:
    """Cross-entropy among the current task's classes alone."""

    classes: range
    source: Source = new_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        logits = outputs.logits[:, self.classes.start : self.classes.stop]
        return F.cross_entropy(logits, batch.labels - self.classes.start)
