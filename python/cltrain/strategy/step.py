"""What one step draws, and how it becomes batches on this rank."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from cltrain.data.samples import Samples
from cltrain.data.transform import Transform
from cltrain.distributed import Ranks
from cltrain.strategy.terms import Batch, Pick, Source

Key = TypeVar("Key")


class Step(NamedTuple):
    """All that is random in one step."""

    stored: Samples
    """The new samples of all ranks, without augmentation."""
    batches: dict[Source, Batch]
    """By source. The first one starts with the new samples."""
    inputs: Tensor
    """Those of all the batches, one after another."""
    together: Batch | None = None
    """All of them as one, where a term's source is `all_samples`."""
    constraints: Sequence[Batch] = ()
    """Batches that only `adjust_gradients` reads."""

    @property
    def is_shared(self) -> bool:
        return next(iter(self.batches.values())).whole is not None


class Loss(NamedTuple):
    total: Tensor
    logits: Tensor
    """Of this rank's new samples."""


def assembled(
    picks: Mapping[Key, Sequence[Pick]], transform: Transform, ranks: Ranks
) -> tuple[dict[Key, Batch], Tensor]:
    """Each key's picks as one batch, and all inputs together: from one call of the fused op."""
    every = [pick for own in picks.values() for pick in own]
    inputs = transform.augmented([pick.store for pick in every], [pick.rows for pick in every])
    labels = [
        own[0][2:] if len(own) == 1 else (torch.cat([pick.labels for pick in own]),) * 2
        for own in picks.values()
    ]
    sizes = [own.shape[0] for own, _ in labels]
    parts = inputs.split_with_sizes(sizes) if len(sizes) > 1 else [inputs]
    batches = {key: Batch(x, *own) for key, x, own in zip(picks, parts, labels, strict=True)}
    if not ranks.can_share(min(sizes)):
        return batches, inputs
    batches = {
        key: Batch(x[ranks.own].clone(), y[ranks.own], targets[ranks.own], whole=size)
        for (key, (x, y, targets, *_)), size in zip(batches.items(), sizes, strict=True)
    }
    return batches, torch.cat([batch.inputs for batch in batches.values()])
