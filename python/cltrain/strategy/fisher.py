"""The samples of a task that its Fisher is measured on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError
from cltrain.strategy.base import Strategy

# Fixed, so that no batch-size option changes the rounding of the estimate.
_FISHER_BATCH = 64


@dataclass(frozen=True)
class PlainBatches:
    """Batches without augmentation. They can be read twice, as EKFAC does, without being held."""

    samples: Samples
    transform: Transform

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.transform.plain(x), y) for x, y in self.samples.batches(_FISHER_BATCH))


@contextlib.contextmanager
def fisher_batches(
    strategy: Strategy, task: Task, most: int | None, generator: torch.Generator
) -> Iterator[PlainBatches]:
    """Yields this rank's batches of up to `most` samples, to measure `context.whole` on."""
    samples = task.train
    if most is not None:
        samples = samples[torch.randperm(len(samples), generator=generator)[:most]]
    if strategy.ranks.can_share(len(samples)):
        samples = samples[strategy.ranks.share]

    unused = _not_behind_logits(strategy)  # Their zeros would lower the Fisher's mean.
    try:
        for param in unused:
            param.requires_grad_(False)
        yield PlainBatches(samples, strategy.transform)
    except FloatingPointError as error:
        raise DivergedError(f"after task {task.index + 1}, {error}. Lower --lr") from error
    finally:
        for param in unused:
            param.requires_grad_(True)


@torch.enable_grad()
def _not_behind_logits(strategy: Strategy) -> list[Tensor]:
    """The method's own parameters that only its terms use, such as a projector's."""
    whole = strategy.context.whole
    if not (params := whole.owned_parameters()):
        return []
    with whole.keeping_modes():
        total = whole.eval()(strategy.network.example).sum()
    if not total.requires_grad:
        return params
    grads = torch.autograd.grad(total, params, allow_unused=True)
    return [param for param, grad in zip(params, grads, strict=True) if grad is None]
