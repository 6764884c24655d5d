"""An objective is a list of terms, each a divergence between the model's outputs and a target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.objective import NegativeEntropy, Potential
from cltrain.models.network import Outputs


class Pick(NamedTuple):
    """Stored samples that a batch will be assembled from."""

    store: Tensor
    rows: Tensor | None
    """None for all."""
    labels: Tensor
    targets: Tensor


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    targets: Tensor
    """What an `OutputTerm` compares with: the labels again, or stored logits."""
    teacher: Outputs | None = None
    """What the last task's network makes of these inputs."""
    queries: Tensor | None = None
    """What a prompt method's frozen network makes of them."""
    noise: Tensor | None = None
    """Draws a variational method's network for them."""
    whole: int | None = None
    """Where this is one rank's share, the size of the whole batch."""


Source = Callable[[Pick], list[Pick]]
"""Draws a term's batch, given the step's new samples. It is empty where there is nothing yet."""


def new_samples(new: Pick) -> list[Pick]:
    return [new]


def all_samples(new: Pick) -> list[Pick]:
    """Stands for everything that the other terms draw, new and replayed, with no further pass."""
    return [new]


class Term(Protocol):
    @property
    def source(self) -> Source:
        """Terms with the same source share one draw and one forward pass."""

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor: ...


@dataclass(frozen=True)
class OutputTerm:
    """D(target, output), or with `reverse`, D(output, target). The targets are the source's."""

    potential: Potential
    source: Source
    weight: float = 1.0
    reverse: bool = False

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        divergence = self.potential.loss(batch.targets, outputs.logits, reverse=self.reverse)
        return divergence if self.weight == 1 else self.weight * divergence


@dataclass(frozen=True)
class TeacherTerm:
    """The same from the teacher's logits, over the first `classes` classes."""

    potential: Potential
    classes: int
    weight: float
    reverse: bool = False
    source: Source = all_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        assert batch.teacher is not None
        pair = (side.logits[:, : self.classes] for side in (batch.teacher, outputs))
        return self.weight * self.potential.loss(*pair, reverse=self.reverse)


@dataclass(frozen=True)
class UniformTerm:
    """The same from logits of zero."""

    potential: Potential
    weight: float
    reverse: bool = False
    source: Source = all_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        zeros = torch.zeros_like(outputs.logits)
        return self.weight * self.potential.loss(zeros, outputs.logits, reverse=self.reverse)


@dataclass(frozen=True)
class WeightTerm:
    """A divergence between weights, which reads no sample."""

    divergence: Callable[[], Tensor]
    weight: float
    source: Source = new_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return self.weight * self.divergence()


class PerTaskHeads(NegativeEntropy):
    """The cross-entropy of each sample among its own task's classes."""

    def __init__(self, task_sizes: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.tasks = torch.repeat_interleave(torch.tensor(task_sizes)).to(device)

    def masked(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A model may have more outputs than there are classes, or fewer while its head grows."""
        logits, tasks = logits[:, : len(self.tasks)], self.tasks[: logits.shape[1]]
        return logits.masked_fill(tasks != tasks[labels, None], -torch.inf)

    def loss(self, targets: Tensor, logits: Tensor, *, reverse: bool = False) -> Tensor:
        return super().loss(targets, self.masked(logits, targets), reverse=reverse)


def flat(params: Iterable[Tensor]) -> Tensor:
    return torch.cat([param.flatten() for param in params])


def regrown(values: Tensor, sizes: Sequence[int], params: Iterable[Tensor]) -> Tensor:
    """What was `flat` for parameters of those sizes, with zeros for the rows that they gained."""
    pairs = zip(values.detach().split(list(sizes)), params, strict=True)
    return torch.cat([F.pad(part, (0, param.numel() - len(part))) for part, param in pairs])


@dataclass(frozen=True)
class OwnHead:
    """Cross-entropy among some classes alone, such as the current task's."""

    classes: range
    source: Source = new_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        logits = outputs.logits[:, self.classes.start : self.classes.stop]
        return F.cross_entropy(logits, batch.labels - self.classes.start)
