"""The samples of a task that its Fisher is measured on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.data.transform import Transform
from cltrain.errors import DivergedError
from cltrain.strategy.base import Strategy

# Fixed, so that no batch-size option changes the rounding of the estimate.
_FISHER_BATCH = 64


@dataclass(frozen=True)
class PlainBatches:
    """They can be read twice, as EKFAC does, without being held."""

    samples: Samples
    transform: Transform

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.transform.plain(x), y) for x, y in self.samples.batches(_FISHER_BATCH))


@contextlib.contextmanager
def fisher_batches(
    strategy: Strategy, task: Task, most: int | None, generator: torch.Generator
) -> Iterator[PlainBatches]:
    samples = task.train
    if most is not None:
        samples = samples[torch.randperm(len(samples), generator=generator)[:most]]
    if strategy.ranks.can_share(len(samples)):
        samples = samples[strategy.ranks.own]

    def only_its_head(_model: object, _inputs: object, logits: Tensor) -> Tensor:
        classes = torch.arange(logits.shape[1], device=logits.device)
        others = (classes < task.classes.start) | (classes >= task.classes.stop)
        return logits.masked_fill(others, -torch.inf) if strategy.setting.own_heads else logits

    hook = strategy.model.register_forward_hook(only_its_head)
    try:
        yield PlainBatches(samples, strategy.transform)
    except FloatingPointError as error:
        raise DivergedError(f"after task {task.index + 1}, {error}. Lower --lr") from error
    finally:
        hook.remove()
