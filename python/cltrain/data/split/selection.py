"""Choosing the classes of each task, and the samples that it trains on and is scored on."""

import itertools
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cltrain.data.dataset import Dataset, Key
from cltrain.data.samples import Samples
from cltrain.data.split.history import History, Members, originals_of
from cltrain.errors import InputError, check_known
from cltrain.options import limits
from cltrain.options.run import TaskOptions

_MOST_DRAWS = 1000


def task_classes(
    dataset: Dataset,
    options: TaskOptions,
    classes: Sequence[int] | None = None,
    *,
    tasks_given: bool = True,
) -> list[list[int]]:
    """Each task's classes, by their numbers in the data set. Only `classes` are used, if given."""
    wanted = set(range(len(dataset.class_names)) if classes is None else classes)
    listed = [kept for task in dataset.tasks or [] if (kept := [c for c in task if c in wanted])]
    # A class that a manifest has in several tasks has several numbers.
    numbers: dict[Key, list[int]] = {}
    for number in [c for task in listed for c in task] or sorted(wanted):
        numbers.setdefault(dataset.keys[number], []).append(number)
    firsts = _ordered([same[0] for same in numbers.values()], dataset, options)
    order = [numbers[dataset.keys[first]] for first in firsts]
    if options.changes_domain:
        return [list(itertools.chain(*order))] * options.tasks[0]
    if options.increment:
        sizes = _increments(
            options.base_classes or options.increment, options.increment, len(order)
        )
    elif tasks_given and options.tasks != (len(listed),):
        sizes = _task_sizes(options.tasks, len(order))
    elif listed:
        if options.class_order or options.class_seed is not None:
            raise InputError("the manifest sets the tasks: to order the classes anew, give --tasks")
        limits.check("tasks", len(listed), limits.TASKS)
        return listed
    else:  # A task of one class would teach no contrast.
        sizes = _task_sizes((max(1, min(options.tasks[0], len(order) // 2)),), len(order))
    limits.check("tasks", len(sizes), limits.TASKS)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [list(itertools.chain(*order[start:stop])) for start, stop in bounds]


def _ordered(classes: list[int], dataset: Dataset, options: TaskOptions) -> list[int]:
    if options.class_seed is not None:
        # iCaRL's code and many after it use this generator, so the seed 1993 gives their order.
        return np.random.RandomState(options.class_seed % 2**32).permutation(classes).tolist()
    if not options.class_order:
        return classes
    numbers = {dataset.class_names[number]: number for number in classes}
    names = [
        name if name in numbers else unicodedata.normalize("NFC", name)
        for name in options.class_order
    ]
    for name in names:
        check_known("class in --class-order", name, numbers)
    if len(names) != len(classes) or len(set(names)) != len(names):
        missing = ", ".join(sorted(numbers.keys() - set(names))[:10]) or "none, but repeats one"
        raise InputError(f"--class-order must name each class once. It lacks {missing}")
    return [numbers[name] for name in names]


def _increments(base: int, increment: int, classes: int) -> list[int]:
    if base > classes:
        raise InputError(
            f"a first task of {base} classes is more than the data's {classes}: lower "
            "--base-classes or --increment"
        )
    return [base, *(min(increment, classes - start) for start in range(base, classes, increment))]


def _task_sizes(tasks: tuple[int, ...], classes: int) -> list[int]:
    if len(tasks) > 1:
        if sum(tasks) != classes:
            raise InputError(f"--tasks adds up to {sum(tasks)} classes, but the data has {classes}")
        return list(tasks)
    if tasks[0] > classes:
        raise InputError(
            f"{tasks[0]} tasks are more than the data's {classes} classes: lower --tasks"
        )
    return _even_sizes(classes, tasks[0])


class ClassRows(NamedTuple):
    """For each class of a data set, by its number, the rows to train on and those to score."""

    train: list[Tensor]
    test: list[Tensor]


def scored_part(dataset: Dataset, options: TaskOptions) -> Samples:
    """The samples that the test rows refer to."""
    return dataset.train if options.validation else dataset.test


class Chooser:
    """Chooses rows of one data set. It reads the samples only if it must recognise some."""

    def __init__(self, dataset: Dataset, *, joins: bool = True) -> None:
        """`joins` keeps copies on one side of --validation."""
        self.dataset, self._joins = dataset, joins
        self._ids: dict[int, Tensor] = {}

    def unseen(
        self, options: TaskOptions, before: History | None, known: Collection[int]
    ) -> ClassRows:
        """The rows that the options select, without the `known` classes' samples that the run saw.

        A known class that has no unseen test sample is scored on the test samples that it has.
        """
        dataset = self.dataset
        train = self._by_class(dataset.train, options.train_per_class)
        test = self._by_class(dataset.test, options.test_per_class)
        earlier: dict[int, Tensor] = {}
        if known and before is not None:
            trained = torch.isin(self._ids_of(dataset.train), before["trained"])
            seen = trained | torch.isin(self._ids_of(dataset.train), before["scored"])
            scored = torch.isin(self._ids_of(scored_part(dataset, options)), before["scored"])
            for number in known:
                rows = train[number]
                earlier[number] = rows[~trained[rows]] if options.validation else test[number]
                train[number] = rows[~seen[rows]]
                if not options.validation:
                    test[number] = test[number][~scored[test[number]]]
        if options.validation:
            held = self._last_share(train, options.validation, joins=self._joins)
            if not held.any():  # Each class is one sample, however often.
                held = self._last_share(train, options.validation, joins=False)
            test = [rows[held[rows]] for rows in train]
            train = [rows[~held[rows]] for rows in train]
        for number, rows in earlier.items():
            if not len(test[number]):
                test[number] = (
                    rows[~torch.isin(rows, train[number])] if options.validation else rows
                )
        return ClassRows(train, test)

    def _last_share(self, by_class: list[Tensor], share: float, *, joins: bool) -> Tensor:
        """A mask of the last distinct training samples of each class, and of their copies."""
        dataset, used = self.dataset, torch.cat(by_class).sort().values
        originals = torch.arange(len(dataset.train))
        if joins and len(used):
            originals[used] = used[originals_of(dataset.train[used], dataset)]
        held = torch.zeros(len(originals), dtype=torch.bool)
        for rows in by_class:
            distinct = rows[originals[rows] == rows]
            held[distinct[max(1, round(len(distinct) * (1 - share))) :]] = True
        return held[originals]

    def holding(self, options: TaskOptions, members: Members) -> ClassRows:
        """The rows that hold an earlier task's samples."""
        parts = self.dataset.train, scored_part(self.dataset, options)
        found = []
        for part, ids in zip(parts, members, strict=True):
            is_member = torch.isin(self._ids_of(part), ids)
            found.append([rows[is_member[rows]] for rows in self._by_class(part, None)])
        return ClassRows(*found)

    def share_found(self, options: TaskOptions, members: Members) -> float:
        """The lesser of the shares of an earlier task's training and test samples that it has."""
        parts = self.dataset.train, scored_part(self.dataset, options)
        found = map(torch.isin, members, map(self._ids_of, parts))
        return min(float(mask.double().mean()) for mask in found)

    def _ids_of(self, part: Samples) -> Tensor:
        if id(part) not in self._ids:
            self._ids[id(part)] = part.fingerprints()
        return self._ids[id(part)]

    def _by_class(self, samples: Samples, most: int | None) -> list[Tensor]:
        counts = samples.labels.bincount(minlength=len(self.dataset.class_names)).tolist()
        return [rows[:most] for rows in samples.labels.argsort(stable=True).split(counts)]


def thinned(
    rows: ClassRows, plan: list[list[int]], options: TaskOptions, first_task: int
) -> ClassRows:
    """The rows that --imbalance and --shots keep. `first_task` is the index of the plan's first."""
    train = list(rows.train)
    if options.imbalance < 1 and first_task == 0:
        numbers = list(itertools.chain(*plan))
        largest = max(len(train[number]) for number in numbers)
        ranked = numbers if options.imbalance_order == "ordered" else sorted(numbers)
        for rank, number in enumerate(ranked):
            share = options.imbalance ** (rank / max(1, len(ranked) - 1))
            train[number] = train[number][: max(1, int(largest * share))]
    if options.shots is not None:
        for number in itertools.chain(*(plan[1:] if first_task == 0 else plan)):
            train[number] = train[number][: options.shots]
    return ClassRows(train, rows.test)


def blurred(
    rows: ClassRows, plan: list[list[int]], options: TaskOptions
) -> tuple[list[list[int]], list[ClassRows]]:
    """Each task's classes and rows in i-Blurry (Koh et al., 2022) or Si-Blurry (Moon et al., 2023).

    Every class has a home task, which is scored on the class's test samples. Like the order of the
    classes, the split depends on --class-seed, and not on --seed.
    """
    generator = torch.Generator().manual_seed(options.class_seed or 0)
    is_random, numbers = options.scenario == "si-blurry", list(itertools.chain(*plan))
    disjoint, blurry = _homes(numbers, len(plan), options.disjoint, is_random, generator)
    owner = torch.empty(1 + max(int(rows.train[n].max()) for n in numbers), dtype=torch.long)
    homes = [own + shared for own, shared in zip(disjoint, blurry, strict=True)]
    for task, home in enumerate(homes):
        owner[torch.cat([rows.train[number] for number in home])] = task
    empty = owner[:0]
    sources = [
        _shuffled(torch.cat([empty, *(rows.train[n] for n in home)]), generator) for home in blurry
    ]
    if is_random:
        wanted = _random_sizes(round(options.blur * sum(map(len, sources))), len(plan), generator)
        given = received = list(map(min, wanted, map(len, sources)))
    else:
        given = [round(options.blur * len(source)) for source in sources]
        received = _even_sizes(sum(given), len(plan))
    spread = torch.cat([source[:count] for source, count in zip(sources, given, strict=True)])
    owner[_shuffled(spread, generator)] = torch.repeat_interleave(torch.tensor(received))
    tasks, chosen = [], []
    for task, home in enumerate(homes):
        train, test = [empty] * len(rows.train), [empty] * len(rows.test)
        for number in home:
            test[number] = rows.test[number]
        for number in itertools.chain(disjoint[task], *blurry):
            train[number] = rows.train[number][owner[rows.train[number]] == task]
        tasks.append([n for n in numbers if len(train[n]) or n in home])
        chosen.append(ClassRows(train, test))
    return tasks, chosen


def _homes(
    numbers: list[int], tasks: int, share: float, is_random: bool, generator: torch.Generator
) -> tuple[list[list[int]], list[list[int]]]:
    """Each task's disjoint classes, and its blurry ones. Every task gets some class."""
    count = round(share * len(numbers))
    kinds = numbers[:count], numbers[count:]
    sizes = [_even_sizes(count, tasks), _even_sizes(len(numbers) - count, tasks)[::-1]]
    if is_random:
        for _ in range(_MOST_DRAWS):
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
