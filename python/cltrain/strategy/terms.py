"""A method's loss is a sum of terms. Each term has a source, which draws its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clkernels.objective import NegativeEntropy, Potential
from cltrain.models.network import Outputs


class Pick(NamedTuple):
    """Stored samples that a batch will be assembled from."""

    store: Tensor
    rows: Tensor | None
    """The rows of the store to take, or None for all."""
    labels: Tensor
    targets: Tensor
    plain: bool = False
    """Whether they go without augmentation."""


class Batch(NamedTuple):
    """The samples that a term, or `Strategy.forward`, is given."""

    inputs: Tensor
    """Augmented, and ready for the model."""
    labels: Tensor
    """Class numbers. When the model predicts they are None, so that nothing can leak."""
    targets: Tensor
    """The stored logits if the source is `memory.logits`, and otherwise the labels again."""
    teacher: Outputs | None = None
    """With `needs_teacher`, the outputs of the model as the last task left it."""
    queries: Tensor | None = None
    """For a method that keeps a frozen network, such as a prompt method, that one's features."""
    noise: Tensor | None = None
    """For a variational method, the normal numbers that draw this step's network."""
    whole: int | None = None
    """Where this is one rank's share of a batch, the size of the whole batch."""
    drawn: Any = None
    """Whatever else the method's `prepare` has drawn for its terms."""

    @classmethod
    def unlabelled(cls, inputs: Tensor, queries: Tensor | None = None) -> "Batch":
        """A batch to predict on."""
        return cls(inputs, None, None, queries=queries)  # type: ignore[arg-type]


Source = Callable[[Pick], list[Pick]]
"""Draws a term's batch, given the step's new samples. It is empty if there is nothing to draw."""


def new_samples(new: Pick) -> list[Pick]:
    """The source of the step's new samples."""
    return [new]


def two_views(new: Pick) -> list[Pick]:
    """The source of the new samples twice, each time with an augmentation of its own."""
    return [new, new]


def all_samples(new: Pick) -> list[Pick]:
    """The source of the new samples and of all that the other terms replay, as one batch.

    It takes no pass of its own: the engine joins the outputs of the other batches.
    """
    return [new]


@dataclass(frozen=True)
class LossTerm:
    """One term of a method's loss.

    Args:
        loss: `loss(batch, outputs)` returns a scalar tensor, the mean over the batch.
        source: the samples that it is computed on: `cltrain.new_samples`, `cltrain.all_samples`,
            or the memory's `labels`, `logits` or `joined`. Terms with the same source share one
            draw and one forward pass. A term is left out while its source has no samples.
        reads_features: False promises that it reads only the logits, which saves a little time.
    """

    loss: Callable[[Batch, Outputs], Tensor]
    source: Source = new_samples
    reads_features: bool = True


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

    return LossTerm(loss, source, reads_features=False)


def from_teacher(
    potential: Potential, classes: int, weight: float, reverse: bool = False
) -> LossTerm:
    """The divergence from the teacher's logits for the first `classes` classes, on all samples."""

    def loss(batch: Batch, outputs: Outputs) -> Tensor:
        assert batch.teacher is not None
        pair = (side.logits[:, :classes] for side in (batch.teacher, outputs))
        return weight * potential.loss(*pair, reverse=reverse)

    return LossTerm(loss, all_samples, reads_features=False)


def from_uniform(potential: Potential, weight: float, reverse: bool = False) -> LossTerm:
    """The divergence from logits of zero, on all samples."""

    def loss(_batch: Batch, outputs: Outputs) -> Tensor:
        zeros = torch.zeros_like(outputs.logits)
        return weight * potential.loss(zeros, outputs.logits, reverse=reverse)

    return LossTerm(loss, all_samples, reads_features=False)
