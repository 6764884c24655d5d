"""The samples of a task that its Fisher is measured on."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError
from cltrain.models.network import logits_in
from cltrain.strategy.base import Strategy, overridden_outside
from cltrain.strategy.terms import Batch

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
    """Yields this rank's batches of up to `most` samples.

    Within the block, a call of the model returns the logits that the method trains on this task.
    """
    samples = task.train
    if most is not None:
        samples = samples[torch.randperm(len(samples), generator=generator)[:most]]
    if strategy.ranks.can_share(len(samples)):
        samples = samples[strategy.ranks.share]

    def only_its_head(logits: Tensor) -> Tensor:
        if not strategy.context.own_heads:
            return logits
        in_task = strategy.context.in_task
        return logits.masked_fill(~F.pad(in_task, (0, logits.shape[1] - len(in_task))), -torch.inf)

    try:
        with _as_the_method_sees_it(strategy, only_its_head):
            yield PlainBatches(samples, strategy.transform)
    except FloatingPointError as error:
        raise DivergedError(f"after task {task.index + 1}, {error}. Lower --lr") from error


@contextlib.contextmanager
def _as_the_method_sees_it(
    strategy: Strategy, change: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Makes a call of the model go through a user's `forward`, and changes its logits."""
    model, replaces = strategy.model, overridden_outside(strategy, "forward")
    earlier, plain, within = vars(model).get("forward"), model.forward, False

    def forward(inputs: Tensor, *more: Any) -> Tensor:
        nonlocal within
        if within:  # the method's own call of the model
            return plain(inputs, *more)
        within = True
        try:
            return change(
                strategy.forward(Batch.unlabelled(inputs)).logits
                if replaces
                else logits_in(plain(inputs))
            )
        finally:
            within = False

    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]
        if earlier is not None:
            vars(model)["forward"] = earlier
