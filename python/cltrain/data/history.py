"""Remembering which samples a run has trained on, so that none of them is scored unnoticed.

A sample is known by a fingerprint of its contents, and not by its name, label or position. So it
is recognised after it has been renamed, moved to another class, or packed into another file.
"""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from cltrain.data.dataset import Dataset, Pool, held_out
from cltrain.data.samples import Samples
from cltrain.errors import InputError, notify


class History(TypedDict):
    """The fingerprints of a run's samples, over all of its data sets. A checkpoint holds it."""

    trained: Tensor
    scored: Tensor
    train_side: Tensor
    """The samples that were not held out, in data sets that came without a test part."""
    test_side: Tensor
    """The samples that were held out of those data sets."""


def empty() -> History:
    """The history of a run that has seen no data."""
    none = torch.zeros(0, dtype=torch.int64)
    return History(trained=none, scored=none, train_side=none, test_side=none)


def fingerprint(contents: Any) -> int:
    """64 bits of a hash of bytes, or of a contiguous array."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def fingerprints(samples: Samples) -> Tensor:
    """A fingerprint of each sample's stored input. Streamed samples are read for it."""
    rows = (row for block in samples.blocks() for row in block.cpu().contiguous().numpy())
    return torch.from_numpy(np.fromiter(map(fingerprint, rows), np.int64, len(samples)))


def _union(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(parts)).unique()


class Ledger:
    """Keeps earlier training samples out of the test sets while a run's tasks are built.

    For each data set, call `begin` and then `screen` for each of its tasks. With `records` false,
    as on resuming, the history is already stored, and only what screening needs is read.
    """

    def __init__(self, *, records: bool) -> None:
        self.records, self._before = records, empty()
        self._found: dict[str, list[Tensor]] = {key: [] for key in empty()}
        self._left_out = 0

    def begin(self, dataset: Dataset, before: History | None) -> Dataset:
        """The data set, split so that each sample stays on the side where the run first had it.

        `before` is the run's history when it was given the data set. A data set that has a test
        part of its own is returned unchanged.
        """
        self._before = before or empty()
        if (pool := dataset.pool) is None or not (self.records or before):
            return dataset
        ids = fingerprints(pool.samples) if pool.fingerprints is None else pool.fingerprints
        in_train = torch.isin(ids, self._before["train_side"]) | torch.isin(
            ids, self._before["trained"]
        )
        in_test = torch.isin(ids, self._before["test_side"])
        # Copies of one sample that lay on both sides keep the usual split.
        held, new = torch.where(in_train & in_test, pool.held, in_test), ~(in_train | in_test)
        held[new] = torch.from_numpy(held_out(pool.samples.labels[new].numpy(), pool.share))
        self._found["train_side"].append(ids[~held])
        self._found["test_side"].append(ids[held])
        train, test = Pool(pool.samples, held).parts()
        return dataclasses.replace(dataset, train=train, test=test)

    def screen(self, index: int, train: Samples, test: Samples) -> Samples:
        """A task's test samples, without those that the run trained on before this data set."""
        before = self._before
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
        if leaked.any():
            self._left_out += int(leaked.sum())
            ids, test = ids[~leaked], test[(~leaked).to(test.labels.device)]
        if self.records:
            self._found["trained"].append(fingerprints(train))
            self._found["scored"].append(ids)
        return test

    def close(self) -> History:
        """Tells the user what was found, and returns the history with the tasks' samples added."""
        before: Any = self._before
        after: Any = {key: _union([before[key], *found]) for key, found in self._found.items()}
        if self._left_out:
            notify(
                f"{self._left_out} test samples are not scored, because the run has trained on "
                "them before"
            )
        scored = torch.cat(self._found["scored"])
        if copies := int(torch.isin(scored, after["trained"]).sum()):
            notify(
                f"{copies} of the {len(scored)} samples that are scored are identical to samples "
                "that the run trains on, which can make its accuracy look too high"
            )
        return after
