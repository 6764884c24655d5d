"""Which classes each task has."""

import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np

from cltrain.data.dataset import Dataset, Key
from cltrain.errors import InputError, check_known
from cltrain.options import limits
from cltrain.options.run import Config


def plan(
    dataset: Dataset,
    config: Config,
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
    firsts = _ordered([same[0] for same in numbers.values()], dataset, config)
    order = [numbers[dataset.keys[first]] for first in firsts]
    if config.changes_domain:
        return [list(itertools.chain(*order))] * config.tasks[0]
    if config.increment:
        sizes = _increments(config.base_classes or config.increment, config.increment, len(order))
    elif tasks_given and config.tasks != (len(listed),):
        sizes = _task_sizes(config.tasks, len(order))
    elif listed:
        if config.class_order or config.class_seed is not None:
            raise InputError("the manifest sets the tasks: to order the classes anew, give --tasks")
        limits.check("tasks", len(listed), limits.TASKS)
        return listed
    else:  # A task of one class would teach no contrast.
        sizes = _task_sizes((max(1, min(config.tasks[0], len(order) // 2)),), len(order))
    limits.check("tasks", len(sizes), limits.TASKS)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [list(itertools.chain(*order[start:stop])) for start, stop in bounds]


def _ordered(classes: list[int], dataset: Dataset, config: Config) -> list[int]:
    if config.class_seed is not None:
        # iCaRL's code and many after it use this generator, so the seed 1993 gives their order.
        return np.random.RandomState(config.class_seed % 2**32).permutation(classes).tolist()
    if not config.class_order:
        return classes
    numbers = {dataset.class_names[number]: number for number in classes}
    names = [
        name if name in numbers else unicodedata.normalize("NFC", name)
        for name in config.class_order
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
    size, left_over = divmod(classes, tasks[0])
    return [size + (index < left_over) for index in range(tasks[0])]
