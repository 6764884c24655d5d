"""Cutting a data set into tasks: of consecutive classes, or of all classes in a new domain."""

import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cltrain.config import Config
from cltrain.data import domains
from cltrain.data.dataset import Dataset, Samples
from cltrain.errors import InputError


@dataclass(frozen=True, eq=False)
class Task:
    index: int
    classes: range
    stored: Samples
    """The training samples, before any change."""
    test: Samples
    """What the task is scored on: held-out training samples, under --validation."""
    change: domains.Change | None = None
    latest: dict[int, Samples] = field(default_factory=dict)
    """Shared by the tasks of a scenario, so that only one holds its changed samples at a time."""

    @property
    def train(self) -> Samples:
        if self.change is None:
            return self.stored
        if self.index not in self.latest:
            self.latest.clear()
            self.latest[self.index] = Samples(self.change(self.stored.inputs), self.stored.labels)
        return self.latest[self.index]


def split(dataset: Dataset, config: Config, device: torch.device) -> list[Task]:
    if config.scenario == "classes":
        return _by_class(
            dataset, config, _task_sizes(config.tasks, len(dataset.class_names)), device
        )
    (whole,) = _by_class(dataset, config, [len(dataset.class_names)], device)
    inputs, labels = whole.test.inputs, whole.test.labels
    changes = domains.changes(config.scenario, config.tasks[0], inputs, config.seed)
    return [
        replace(whole, index=index, test=Samples(change(inputs), labels), change=change)
        for index, change in enumerate(changes)
    ]


def _by_class(
    dataset: Dataset, config: Config, sizes: list[int], device: torch.device
) -> list[Task]:
    count = len(dataset.class_names)
    train = _rows_by_class(dataset.train, count, config.train_per_class)
    scored, test = dataset.test, _rows_by_class(dataset.test, count, config.test_per_class)
    if config.validation:
        kept = [max(1, round(len(rows) * (1 - config.validation))) for rows in train]
        scored, test = dataset.train, [rows[n:] for rows, n in zip(train, kept, strict=True)]
        train = [rows[:n] for rows, n in zip(train, kept, strict=True)]
    tasks = []
    for index, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        test_rows = torch.cat(test[start:stop])
        if len(test_rows) == 0:
            names = ", ".join(dataset.class_names[start:stop])
            raise InputError(
                f"task {index + 1} has no samples to be scored on: its classes are {names}"
            )
        samples = dataset.train[torch.cat(train[start:stop])]
        tasks.append(
            Task(index, range(start, stop), samples.to(device), scored[test_rows].to(device))
        )
    return tasks


def _task_sizes(tasks: tuple[int, ...], classes: int) -> list[int]:
    if len(tasks) > 1:
        if sum(tasks) != classes:
            raise InputError(f"--tasks adds up to {sum(tasks)} classes, but the data has {classes}")
        return list(tasks)
    if tasks[0] > classes:
        raise InputError(
            f"{tasks[0]} tasks are more than the data's {classes} classes: lower --tasks"
        )
    size, left_over = divmod(classes, tasks[0])
    return [size + (index < left_over) for index in range(tasks[0])]


def _rows_by_class(samples: Samples, classes: int, most: int | None) -> list[Tensor]:
    counts = samples.labels.bincount(minlength=classes).tolist()
    return [rows[:most] for rows in samples.labels.argsort(stable=True).split(counts)]
