"""The terms that several methods use: cross-entropies, and divergences from some target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.objective import NegativeEntropy, Potential
from cltrain.models.network import Outputs
from cltrain.strategy.terms import Batch, LossTerm, Source, all_samples


class PerTaskHeads(NegativeEntropy):
    """The cross-entropy of each sample among its own task's classes."""

    def __init__(self, task_sizes: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.tasks = torch.repeat_interleave(torch.tensor(task_sizes)).to(device)

    def masked(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The logits, with −∞ for the classes of other tasks than each sample's own."""
        # A model may have more outputs than there are classes, or fewer while its head grows.
        logits, tasks = logits[:, : len(self.tasks)], self.tasks[: logits.shape[1]]
        return logits.masked_fill(tasks != tasks[labels, None], -torch.inf)

    def loss(self, targets: Tensor, logits: Tensor, *, reverse: bool = False) -> Tensor:
        return super().loss(targets, self.masked(logits, targets), reverse=reverse)


def from_targets(
    potential: Potential, source: Source, weight: float = 1.0, reverse: bool = False
) -> LossTerm:
    """weight·D(target, output) for the source's targets, or with `reverse`, D(output, target)."""

    def loss(batch: Batch, outputs: Outputs) -> Tensor:
        divergence = potential.loss(batch.targets, outputs.logits, reverse=reverse)
        return divergence if weight == 1 else weight * divergence

    return LossTerm(loss, source)


def from_teacher(
    potential: Potential, classes: int, weight: float, reverse: bool = False
) -> LossTerm:
    """The divergence from the teacher's logits for the first `classes` classes, on all samples."""

    def loss(batch: Batch, outputs: Outputs) -> Tensor:
        assert batch.teacher is not None
        pair = (side.logits[:, :classes] for side in (batch.teacher, outputs))
        return weight * potential.loss(*pair, reverse=reverse)

    return LossTerm(loss, all_samples)


def from_uniform(potential: Potential, weight: float, reverse: bool = False) -> LossTerm:
    """The divergence from logits of zero, on all samples."""

    def loss(_batch: Batch, outputs: Outputs) -> Tensor:
        zeros = torch.zeros_like(outputs.logits)
        return weight * potential.loss(zeros, outputs.logits, reverse=reverse)

    return LossTerm(loss, all_samples)
