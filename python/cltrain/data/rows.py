"""Choosing which rows of a data set each task trains on, and which it is scored on."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from cltrain.config.options import Config
from cltrain.data import copies
from cltrain.data.dataset import Dataset
from cltrain.data.fingerprints import fingerprints
from cltrain.data.history import History, Members
from cltrain.data.samples import Samples


class Rows(NamedTuple):
    """For each class of a data set, by its number, the rows to train on and those to score."""

    train: list[Tensor]
    test: list[Tensor]


def scored_part(dataset: Dataset, config: Config) -> Samples:
    """The samples that the test rows refer to."""
    return dataset.train if config.validation else dataset.test


class Chooser:
    """Chooses rows of one data set. It reads the samples only if it must recognise some."""

    def __init__(self, dataset: Dataset, *, joins: bool = True) -> None:
        """`joins` keeps copies on one side of --validation."""
        self.dataset, self._joins = dataset, joins
        self._ids: dict[int, Tensor] = {}

    def unseen(self, config: Config, before: History | None, known: Collection[int]) -> Rows:
        """The rows that the options select, without the `known` classes' samples that the run saw.

        A known class that has no unseen test sample is scored on the test samples that it has.
        """
        dataset = self.dataset
        train = self._by_class(dataset.train, config.train_per_class)
        test = self._by_class(dataset.test, config.test_per_class)
        earlier: dict[int, Tensor] = {}
        if known and before is not None:
            trained = torch.isin(self._ids_of(dataset.train), before["trained"])
            seen = trained | torch.isin(self._ids_of(dataset.train), before["scored"])
            scored = torch.isin(self._ids_of(scored_part(dataset, config)), before["scored"])
            for number in known:
                rows = train[number]
                earlier[number] = rows[~trained[rows]] if config.validation else test[number]
                train[number] = rows[~seen[rows]]
                if not config.validation:
                    test[number] = test[number][~scored[test[number]]]
        if config.validation:
            held = self._last_share(train, config.validation, joins=self._joins)
            if not held.any():  # Each class is one sample, however often.
                held = self._last_share(train, config.validation, joins=False)
            test = [rows[held[rows]] for rows in train]
            train = [rows[~held[rows]] for rows in train]
        for number, rows in earlier.items():
            if not len(test[number]):
                test[number] = rows[~torch.isin(rows, train[number])] if config.validation else rows
        return Rows(train, test)

    def _last_share(self, by_class: list[Tensor], share: float, *, joins: bool) -> Tensor:
        """A mask of the last distinct training samples of each class, and of their copies."""
        dataset, used = self.dataset, torch.cat(by_class).sort().values
        originals = torch.arange(len(dataset.train))
        if joins and len(used):
            originals[used] = used[
                copies.originals(dataset.train[used], near=not dataset.is_curated)
            ]
        held = torch.zeros(len(originals), dtype=torch.bool)
        for rows in by_class:
            distinct = rows[originals[rows] == rows]
            held[distinct[max(1, round(len(distinct) * (1 - share))) :]] = True
        return held[originals]

    def holding(self, config: Config, members: Members) -> Rows:
        """The rows that hold an earlier task's samples."""
        parts = self.dataset.train, scored_part(self.dataset, config)
        found = []
        for part, ids in zip(parts, members, strict=True):
            is_member = torch.isin(self._ids_of(part), ids)
            found.append([rows[is_member[rows]] for rows in self._by_class(part, None)])
        return Rows(*found)

    def shares_found(self, config: Config, members: Members) -> list[float]:
        """The shares of an earlier task's training and test samples that the data set has."""
        parts = self.dataset.train, scored_part(self.dataset, config)
        return [
            float(torch.isin(ids, self._ids_of(part)).double().mean())
            for part, ids in zip(parts, members, strict=True)
        ]

    def _ids_of(self, part: Samples) -> Tensor:
        if id(part) not in self._ids:
            self._ids[id(part)] = fingerprints(part)
        return self._ids[id(part)]

    def _by_class(self, samples: Samples, most: int | None) -> list[Tensor]:
        counts = samples.labels.bincount(minlength=len(self.dataset.class_names)).tolist()
        return [rows[:most] for rows in samples.labels.argsort(stable=True).split(counts)]
