"""Cutting a data set into tasks of consecutive classes."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from cltrain.config import Config
from cltrain.data.dataset import Dataset, Samples
from cltrain.errors import InputError


@dataclass(frozen=True)
class Task:
    index: int
    classes: range
    train: Samples
    test: Samples
    """What the task is scored on: held-out training samples, under --validation."""


def split(dataset: Dataset, config: Config, device: torch.device) -> list[Task]:
    count = len(dataset.class_names)
    sizes = _task_sizes(config.tasks, count)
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
