"""Remembering which samples a run has trained on, so that none of them is scored unnoticed."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from cltrain.data.dataset import Dataset, Pool
from cltrain.data.fingerprints import fingerprints, held_together, originals_of
from cltrain.data.samples import Samples
from cltrain.errors import InputError, notify

Namer = Callable[[int], str]
"""From a sample's place in a task's training or test samples to what its user calls it."""
_NAMED = 10

Members = tuple[Tensor, Tensor]
"""The fingerprints of a task's training samples, and of its test samples."""


class History(TypedDict):
    """The fingerprints of a run's samples, over all of its data sets. A checkpoint holds it."""

    trained: Tensor
    scored: Tensor
    train_side: Tensor
    """The samples that were not held out, in data sets that came without a test part."""
    test_side: Tensor
    """The samples that were held out of those data sets."""
    labelled: NotRequired[Tensor]
    """Rows of a trained sample and the label that it had. Older checkpoints lack it."""


def empty() -> History:
    """The history of a run that has seen no data."""
    none = torch.zeros(0, dtype=torch.int64)
    return History(trained=none, scored=none, train_side=none, test_side=none)


def _union(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(parts)).unique()


class Ledger:
    """Keeps earlier training samples out of the test sets while a run's tasks are built.

    For each data set, call `begin` and then `screen` for each of its tasks. With `records` false,
    as on resuming, the history is already stored, and only what screening needs is read.
    """

    def __init__(self, *, records: bool) -> None:
        self.records = records
        self._found: dict[str, list[Tensor]] = {key: [] for key in empty()}
        self._left_out = 0
        self._labelled: list[Tensor] = []
        self._namers: list[tuple[Tensor, Namer, Tensor, Namer]] = []
        self.members: dict[int, Members] = {}
        """By the index of each task that has been screened, if it records."""

    def begin(self, dataset: Dataset, before: History | None, *, joins: bool = True) -> Dataset:
        """The data set, split so that each sample stays on the side where the run first had it.

        `before` is the run's history when it was given the data set. A data set that has a test
        part of its own is returned unchanged. `joins` keeps copies on one side.
        """
        if (pool := dataset.pool) is None or not (self.records or before or joins):
            return dataset
        ids = fingerprints(pool.samples) if pool.fingerprints is None else pool.fingerprints
        before = before or empty()
        in_train = torch.isin(ids, before["train_side"]) | torch.isin(ids, before["trained"])
        in_test = torch.isin(ids, before["test_side"])
        # Copies of one sample that lay on both sides keep the usual split.
        held, new = torch.where(in_train & in_test, pool.held, in_test), ~(in_train | in_test)
        labels, alone = pool.samples.labels, torch.arange(len(ids))
        originals = originals_of(pool.samples, near=not dataset.is_curated) if joins else alone
        follows = new & torch.isin(originals, originals[~new])
        held[follows] = ~torch.isin(originals[follows], originals[~new & ~held])
        new &= ~follows
        held[new] = held_together(labels, originals, new, pool.share)
        if not held.any():  # Each class is one sample, however often. `close` says so.
            held[new] = held_together(labels, alone, new, pool.share)
        self._found["train_side"].append(ids[~held])
        self._found["test_side"].append(ids[held])
        train, test = Pool(pool.samples, held).parts()
        return dataclasses.replace(dataset, train=train, test=test)

    def screen(
        self,
        index: int,
        train: Samples,
        test: Samples,
        before: History | None,
        names: tuple[Namer, Namer],
    ) -> Samples:
        """A task's test samples, without those that the run trained on before this data set."""
        before = before or empty()
        if not (self.records or len(before["trained"])):
            return test
        ids = fingerprints(test)
        # A copy that was already scored stays, so that the task's accuracies remain comparable.
        leaked = torch.isin(ids, before["trained"]) & ~torch.isin(ids, before["scored"])
        if leaked.all():
            raise InputError(
                f"the run has trained on every test sample of task {index + 1}: give test samples "
                "that it has not seen"
            )
        kept = (~leaked).nonzero()[:, 0]
        if leaked.any():
            self._left_out += int(leaked.sum())
            ids, test = ids[~leaked], test[(~leaked).to(test.labels.device)]
        if self.records:
            self.members[index] = (trained := fingerprints(train)), ids
            self._labelled.append(torch.stack([trained, train.labels.cpu()], 1))
            self._namers.append((trained, names[0], ids, lambda place: names[1](int(kept[place]))))
            self._found["trained"].append(trained)
            self._found["scored"].append(ids)
        return test

    def close(self, earlier: History | None) -> History:
        """Tells the user what was found, and returns the history with the tasks' samples added."""
        before: Any = earlier or empty()
        after: Any = {key: _union([before[key], *found]) for key, found in self._found.items()}
        labelled = [before["labelled"]] if "labelled" in before else []
        after["labelled"] = torch.from_numpy(
            np.unique(torch.cat(labelled + self._labelled), axis=0)
        )
        if self._left_out:
            notify(
                f"{self._left_out} test samples are not scored, because the run has trained on "
                "them before"
            )
        self._name_copies(after["trained"])
        return after

    def _name_copies(self, trained: Tensor) -> None:
        scored = torch.cat(self._found["scored"])
        if not (count := int(torch.isin(scored, trained).sum())):
            return
        pairs = (
            f"{name(place)} is {self._trained_as(ids[place])}"
            for _, _, ids, name in self._namers
            for place in torch.isin(ids, trained).nonzero()[:, 0].tolist()
        )
        listed = "; ".join(itertools.islice(pairs, _NAMED)) + "; and more" * (count > _NAMED)
        notify(
            f"{count} of the {len(scored)} samples that are scored are identical to samples that "
            f"the run trains on, which can make its accuracy look too high: {listed}"
        )

    def _trained_as(self, sample: Tensor) -> str:
        for ids, name, _, _ in self._namers:
            if len(places := (ids == sample).nonzero()):
                return name(int(places[0]))
        return "in earlier data"
