"""Choosing which rows of a data set each task trains on, and which it is scored on."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from cltrain.data.dataset import Dataset
from cltrain.data.fingerprints import fingerprints, originals_of
from cltrain.data.samples import Samples
from cltrain.data.split.history import History, Members
from cltrain.errors import InputError
from cltrain.options.run import Config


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
            originals[used] = used[originals_of(dataset.train[used], near=not dataset.is_curated)]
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


_MOST_DRAWS = 1000


def thinned(rows: Rows, plan: list[list[int]], config: Config, first_task: int) -> Rows:
    """The rows that --imbalance and --shots keep. `first_task` is the index of the plan's first."""
    train = list(rows.train)
    if config.imbalance < 1 and first_task == 0:
        numbers = list(itertools.chain(*plan))
        largest = max(len(train[number]) for number in numbers)
        ranked = numbers if config.imbalance_order == "ordered" else sorted(numbers)
        for rank, number in enumerate(ranked):
            share = config.imbalance ** (rank / max(1, len(ranked) - 1))
            train[number] = train[number][: max(1, int(largest * share))]
    if config.shots is not None:
        for number in itertools.chain(*plan[first_task == 0 :]):
            train[number] = train[number][: config.shots]
    return Rows(train, rows.test)


def blurred(
    rows: Rows, plan: list[list[int]], config: Config
) -> tuple[list[list[int]], list[Rows]]:
    """Each task's classes and rows in i-Blurry (Koh et al., 2022) or Si-Blurry (Moon et al., 2023).

    Every class has a home task, which is scored on the class's test samples. Like the order of the
    classes, the split depends on --class-seed, and not on --seed.
    """
    generator = torch.Generator().manual_seed(config.class_seed or 0)
    is_random, numbers = config.scenario == "si-blurry", list(itertools.chain(*plan))
    disjoint, blurry = _homes(numbers, len(plan), config.disjoint, is_random, generator)
    owner = torch.empty(1 + max(int(rows.train[n].max()) for n in numbers), dtype=torch.long)
    for task, home in enumerate(map(list.__add__, disjoint, blurry)):
        owner[torch.cat([rows.train[number] for number in home])] = task
    empty = owner[:0]
    sources = [
        _shuffled(torch.cat([empty, *(rows.train[n] for n in home)]), generator) for home in blurry
    ]
    if is_random:
        wanted = _random_sizes(round(config.blur * sum(map(len, sources))), len(plan), generator)
        given = received = list(map(min, wanted, map(len, sources)))
    else:
        given = [round(config.blur * len(source)) for source in sources]
        received = _even_sizes(sum(given), len(plan))
    pool = torch.cat([source[:count] for source, count in zip(sources, given, strict=True)])
    owner[_shuffled(pool, generator)] = torch.repeat_interleave(torch.tensor(received))
    tasks, chosen = [], []
    for task, home in enumerate(map(list.__add__, disjoint, blurry)):
        train, test = [empty] * len(rows.train), [empty] * len(rows.test)
        for number in home:
            test[number] = rows.test[number]
        for number in itertools.chain(disjoint[task], *blurry):
            train[number] = rows.train[number][owner[rows.train[number]] == task]
        tasks.append([n for n in numbers if len(train[n]) or n in home])
        chosen.append(Rows(train, test))
    return tasks, chosen


def _homes(
    numbers: list[int], tasks: int, share: float, is_random: bool, generator: torch.Generator
) -> tuple[list[list[int]], list[list[int]]]:
    """Each task's disjoint classes, and its blurry ones. Every task gets some class."""
    count = round(share * len(numbers))
    kinds = numbers[:count], numbers[count:]
    sizes = [_even_sizes(count, tasks), _even_sizes(len(numbers) - count, tasks)[::-1]]
    for _ in range(_MOST_DRAWS if is_random else 0):
        sizes = [_random_sizes(len(kind), tasks, generator) for kind in kinds]
        if all(map(max, *sizes)):
            break
    if not all(map(max, *sizes)):
        raise InputError("si-blurry would leave a task without a class: lower --tasks")
    disjoint, blurry = (
        [part.tolist() for part in torch.tensor(kind, dtype=torch.long).split(counts)]
        for kind, counts in zip(kinds, sizes, strict=True)
    )
    return disjoint, blurry


def _even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _random_sizes(total: int, parts: int, generator: torch.Generator) -> list[int]:
    cuts = sorted(torch.randint(total + 1, (parts - 1,), generator=generator).tolist())
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def _shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator)]
