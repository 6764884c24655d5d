"""What one step draws, and how it becomes batches on this rank."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.distributed import Ranks
from cltrain.strategy.terms import Batch, Pick, Source

Key = TypeVar("Key")


class Step(NamedTuple):
    """Everything that is random in one step, so that its loss can be computed again."""

    stored: Samples
    """The new samples of all ranks, as they are stored: without augmentation."""
    batches: dict[Source, Batch]
    """The batches that go through the model, by source. The first starts with the new samples."""
    inputs: Tensor
    """The inputs of all those batches, one after another."""
    terms: Sequence[Any] = ()
    """The terms of this step's loss."""
    constraints: Sequence[Batch] = ()
    """Further batches, which only `adjust_gradients` reads."""
    parts: Sequence["Step"] = ()
    """Under --accumulate, a step for each batch. The other fields are then those of the first."""

    @property
    def is_shared(self) -> bool:
        """Whether this rank holds only a share of each batch."""
        return next(iter(self.batches.values())).whole is not None

    def with_each_batch(self, **columns: Sequence[Any]) -> "Step":
        """The step with fields of its batches set. Each keyword has a value for each batch."""
        batches = {
            source: batch._replace(**{name: values[index] for name, values in columns.items()})
            for index, (source, batch) in enumerate(self.batches.items())
        }
        return self._replace(batches=batches)

    def with_batch(self, source: Source, batch: Batch) -> "Step":
        """The step with another batch for that source, which may have another size."""
        batches = self.batches | {source: batch}
        parts = [part.inputs for part in batches.values()]
        return self._replace(batches=batches, inputs=torch.cat(parts) if parts[1:] else parts[0])

    def sizes(self) -> list[int]:
        """This rank's samples in each batch."""
        return [batch.labels.shape[0] for batch in self.batches.values()]


def assembled(
    picks: Mapping[Key, Sequence[Pick]], transform: Transform, ranks: Ranks, *, shares: bool = True
) -> tuple[dict[Key, Batch], Tensor]:
    """Each key's picks as one batch, and all inputs together, from one call of the fused op.

    With `shares`, each of several ranks keeps its share, unless a batch is too small for that.
    """
    every = [pick for group in picks.values() for pick in group]
    stores, rows, _, _, plain = map(list, zip(*every, strict=True))
    inputs = _partly_plain(every, transform) if any(plain) else transform.augmented(stores, rows)
    labelled = [group[0][2:4] if len(group) == 1 else _joined(group) for group in picks.values()]
    sizes = [labels.shape[0] for labels, _ in labelled]
    parts = inputs.split_with_sizes(sizes) if len(sizes) > 1 else [inputs]
    batches = {key: Batch(x, *pair) for key, x, pair in zip(picks, parts, labelled, strict=True)}
    if not (shares and ranks.can_share(min(sizes))):
        return batches, inputs
    batches = {
        key: Batch(x[ranks.share].clone(), y[ranks.share], targets[ranks.share], whole=size)
        for (key, (x, y, targets, *_)), size in zip(batches.items(), sizes, strict=True)
    }
    return batches, torch.cat([batch.inputs for batch in batches.values()])


def _partly_plain(picks: Sequence[Pick], transform: Transform) -> Tensor:
    """The inputs of picks of which some go without augmentation."""
    parts = []
    for plain, run in itertools.groupby(picks, lambda pick: pick.plain):
        stores, rows, *_ = map(list, zip(*run, strict=True))
        if plain:
            parts += [
                transform.plain(x if r is None else x[r]) for x, r in zip(stores, rows, strict=True)
            ]
        else:
            parts.append(transform.augmented(stores, rows))
    return torch.cat(parts)


def _joined(picks: Sequence[Pick]) -> tuple[Tensor, Tensor]:
    """The labels and the targets of several picks."""
    labels = torch.cat([pick.labels for pick in picks])
    if all(pick.targets is pick.labels for pick in picks):
        return labels, labels
    return labels, torch.cat([pick.targets for pick in picks])
