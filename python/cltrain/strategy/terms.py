"""A method's loss is a sum of terms. Each term has a source, which draws its batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cltrain.models.network import Outputs


class Pick(NamedTuple):
    """Stored samples that a batch will be assembled from."""

    store: Tensor
    rows: Tensor | None
    """The rows of the store to take, or None for all."""
    labels: Tensor
    targets: Tensor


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
    """For a prompt method, the frozen network's features of the inputs."""
    noise: Tensor | None = None
    """For a variational method, the normal numbers that draw this step's network."""
    whole: int | None = None
    """Where this is one rank's share of a batch, the size of the whole batch."""

    @classmethod
    def unlabelled(cls, inputs: Tensor, queries: Tensor | None = None) -> "Batch":
        """A batch to predict on."""
        return cls(inputs, None, None, queries=queries)  # type: ignore[arg-type]


Source = Callable[[Pick], list[Pick]]
"""Draws a term's batch, given the step's new samples. It is empty if there is nothing to draw."""


def new_samples(new: Pick) -> list[Pick]:
    """The source of the step's new samples."""
    return [new]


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
    """

    loss: Callable[[Batch, Outputs], Tensor]
    source: Source = new_samples
