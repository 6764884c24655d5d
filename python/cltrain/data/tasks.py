"""Cutting a data set into tasks: of some classes each, or of all classes in a new domain."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cltrain.config.options import Config
from cltrain.data import domains, order, room
from cltrain.data.dataset import Dataset
from cltrain.data.history import Ledger
from cltrain.data.samples import Change, Samples
from cltrain.errors import InputError


@dataclass(frozen=True, eq=False)
class Task:
    """One task of a run: its classes, and its training and test samples."""

    index: int
    classes: range
    """Labels count the classes in the order in which they are learned."""
    names: list[str]
    stored: Samples
    """The training samples, before any permutation or rotation."""
    test: Samples
    """What the task is scored on: held-out training samples, under --validation."""
    previous: "Task | None" = field(default=None, repr=False)
    change: Change | None = None
    latest: dict[int, Samples] = field(default_factory=dict)
    """Shared by the tasks of a scenario, so that only one holds its changed samples at a time."""

    @property
    def new_classes(self) -> range:
        return self.classes

    @property
    def train(self) -> Samples:
        """The training samples, with the task's permutation or rotation applied."""
        if self.change is None:
            return self.stored
        if self.index not in self.latest:
            self.latest.clear()
            self.latest[self.index] = self.stored.changed(self.change)
        return self.latest[self.index]

    def so_far(self) -> list["Task"]:
        """The earlier tasks whose data is available, followed by this one."""
        tasks = [self]
        while (previous := tasks[-1].previous) is not None:
            tasks.append(previous)
        return tasks[::-1]


@dataclass(frozen=True)
class Start:
    """The first task index and first label of a data set, in a run that has had other data sets."""

    task: int = 0
    label: int = 0
    previous: Task | None = None


def split(
    dataset: Dataset,
    config: Config,
    device: torch.device,
    plan: list[list[int]] | None = None,
    start: Start | None = None,
    ledger: Ledger | None = None,
) -> list[Task]:
    """Cuts a data set into tasks. `plan` has each task's classes, by the data set's numbers."""
    plan, start = plan or order.plan(dataset, config), start or Start()
    ledger = ledger or Ledger(records=False)
    if config.scenario == "classes":
        return _by_class(dataset, config, plan, device, start, ledger)
    (whole,) = _by_class(dataset, config, plan[:1], device, Start(), ledger)
    changes = domains.changes(
        config.scenario, start.task + len(plan), whole.test.example, config.seed
    )
    tasks, previous = [], start.previous
    for index, change in list(enumerate(changes))[start.task :]:
        test = whole.test.changed(change)
        tasks.append(
            previous := replace(whole, index=index, test=test, change=change, previous=previous)
        )
    return tasks


def _by_class(
    dataset: Dataset,
    config: Config,
    plan: list[list[int]],
    device: torch.device,
    start: Start,
    ledger: Ledger,
) -> list[Task]:
    count = len(dataset.class_names)
    train = _rows_by_class(dataset.train, count, config.train_per_class)
    scored, test = dataset.test, _rows_by_class(dataset.test, count, config.test_per_class)
    if config.validation:
        kept = [max(1, round(len(rows) * (1 - config.validation))) for rows in train]
        scored, test = dataset.train, [rows[n:] for rows, n in zip(train, kept, strict=True)]
        train = [rows[:n] for rows, n in zip(train, kept, strict=True)]
    for index, classes in enumerate(plan, start.task + 1):
        if not any(len(test[number]) for number in classes):
            listed = ", ".join(dataset.class_names[number] for number in classes)
            raise InputError(
                f"task {index} has no samples to be scored on: its classes are {listed}"
            )
    used = sum(len(train[number]) + len(test[number]) for classes in plan for number in classes)
    streams = dataset.can_stream and room.streams(
        config.stream, used * dataset.train[:1].nbytes, device
    )

    def samples(source: Samples, rows: list[Tensor], labels: range) -> Samples:
        numbers = torch.tensor(labels).repeat_interleave(torch.tensor(list(map(len, rows))))
        picked = source[torch.cat(rows)].annotated(numbers)
        if not dataset.can_stream:
            return picked.held().to(device)
        # On its way to a GPU, a stream is decoded by several workers.
        return picked.to(device) if streams else picked.to(device).held()

    tasks, previous, first = [], start.previous, start.label
    for index, classes in enumerate(plan, start.task):
        labels, names = (
            range(first, first + len(classes)),
            [dataset.class_names[c] for c in classes],
        )
        stored, test_samples = (
            samples(source, [rows[number] for number in classes], labels)
            for source, rows in ((dataset.train, train), (scored, test))
        )
        # The ledger reads every streamed sample, so a damaged file is named before training.
        test_samples = ledger.screen(index, stored, test_samples)
        tasks.append(previous := Task(index, labels, names, stored, test_samples, previous))
        first = labels.stop
    return tasks


def _rows_by_class(samples: Samples, classes: int, most: int | None) -> list[Tensor]:
    counts = samples.labels.bincount(minlength=classes).tolist()
    return [rows[:most] for rows in samples.labels.argsort(stable=True).split(counts)]
