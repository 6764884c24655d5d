"""Cutting a data set into tasks: of some classes each, or of all classes in a new domain."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data import memory_limits
from cltrain.data.dataset import Dataset, Key
from cltrain.data.samples import Change, Samples
from cltrain.data.split import selection
from cltrain.data.split.history import History, Ledger, Members, Namer
from cltrain.data.split.selection import Chooser, scored_part
from cltrain.data.workers import keeping_workers
from cltrain.errors import InputError
from cltrain.options.run import DataOptions

_ROTATED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Task:
    """One task of a run: its classes, and its training and test samples."""

    index: int
    classes: Sequence[int]
    """The labels of its classes, in rising order. Labels count the classes by first appearance."""
    new_classes: range
    """The labels of the classes that no earlier task had."""
    names: list[str]
    """The name of each of `classes`."""
    stored: Samples
    """The training samples, before any permutation or rotation."""
    test: Samples
    """What the task is scored on: held-out training samples, under --validation."""
    previous: "Task | None" = field(default=None, repr=False)
    change: Change | None = None
    latest: dict[int, Samples] = field(default_factory=dict)
    """Shared by the tasks of a scenario, so that only one holds its changed samples at a time."""

    @property
    def train(self) -> Samples:
        """The training samples, with the task's permutation or rotation applied."""
        if self.change is None:
            return self.stored
        if self.index not in self.latest:
            self.latest.clear()
            self.latest[self.index] = self.stored.changed(self.change)
        return self.latest[self.index]

    @property
    def new_names(self) -> list[str]:
        """The name of each of `new_classes`."""
        return self.names[len(self.names) - len(self.new_classes) :]

    @property
    def has_whole_past(self) -> bool:
        """Whether the data of every earlier task is available."""
        return len(self.so_far()) > self.index

    def so_far(self) -> list["Task"]:
        """The earlier tasks whose data is available, followed by this one."""
        tasks = [self]
        while (previous := tasks[-1].previous) is not None:
            tasks.append(previous)
        return tasks[::-1]


@dataclass(frozen=True)
class Start:
    """How a data set joins a run that has had other data sets."""

    task: int = 0
    """The index of its first task."""
    label: int = 0
    """How many classes the run had before it."""
    previous: Task | None = None
    before: History | None = None
    labels: list[list[int]] | None = None
    """The run's label for each number of the plan. Without it, all classes are new."""
    members: list[Members] | None = None
    """Each task's samples, if the tasks were first made from an earlier state of the data."""


def labels_for(
    dataset: Dataset, plan: list[list[int]], first: int, known: Mapping[Key, int] = {}
) -> list[list[int]]:
    """The label for each number of the plan. New classes count from `first` as they appear."""
    labels, offset = dict(known), first - len(known)
    return [
        [labels.setdefault(dataset.keys[number], offset + len(labels)) for number in task]
        for task in plan
    ]


@keeping_workers()
def split(
    dataset: Dataset | Chooser,
    options: DataOptions,
    device: torch.device,
    seed: int,
    plan: list[list[int]] | None = None,
    start: Start | None = None,
    ledger: Ledger | None = None,
) -> list[Task]:
    """Cuts a data set into tasks. `plan` has each task's classes, by the data set's numbers."""
    chooser = dataset if isinstance(dataset, Chooser) else Chooser(dataset)
    plan, start = plan or selection.task_classes(chooser.dataset, options), start or Start()
    ledger = ledger or Ledger(records=False)
    if not options.changes_domain:
        return _by_class(chooser, options, plan, device, start, ledger)
    (whole,) = _by_class(chooser, options, plan[:1], device, Start(before=start.before), ledger)
    changes = domain_changes(options.scenario, start.task + len(plan), whole.test.example, seed)
    tasks, previous, count = [], start.previous, len(whole.classes)
    for index, change in list(enumerate(changes))[start.task :]:
        new, test = range(count if index else 0, count), whole.test.changed(change)
        previous = replace(
            whole, index=index, new_classes=new, test=test, change=change, previous=previous
        )
        tasks.append(previous)
    return tasks


def _by_class(
    chooser: Chooser,
    options: DataOptions,
    plan: list[list[int]],
    device: torch.device,
    start: Start,
    ledger: Ledger,
) -> list[Task]:
    dataset, scored = chooser.dataset, scored_part(chooser.dataset, options)
    labels = start.labels or labels_for(dataset, plan, start.label)
    if start.members is None:
        numbered = zip(itertools.chain(*labels), itertools.chain(*plan), strict=True)
        known = [number for label, number in numbered if label < start.label]
        rows = selection.thinned(
            chooser.unseen(options, start.before, known), plan, options, start.task
        )
        chosen = [rows] * len(plan)
        if options.is_blurry:
            plan, chosen = selection.blurred(rows, plan, options)
            labels = labels_for(dataset, plan, start.label)
    else:
        chosen = [chooser.holding(options, members) for members in start.members]
    pairs = [sorted(zip(*task, strict=True)) for task in zip(labels, plan, strict=True)]
    used = 0
    for index, (numbers, rows) in enumerate(zip(plan, chosen, strict=True), start.task + 1):
        for part, purpose in zip(rows, ("learned from", "scored on"), strict=True):
            if not (count := sum(len(part[number]) for number in numbers)):
                listed = ", ".join(dataset.class_names[number] for number in numbers)
                raise InputError(
                    f"task {index} has no samples to be {purpose}: its classes are {listed}"
                )
            used += count
    is_streamed = dataset.can_stream and memory_limits.streams(
        options.stream, used * dataset.train[:1].nbytes, device
    )

    def samples(source: Samples, rows: list[Tensor], labels: list[int]) -> tuple[Samples, Namer]:
        numbers = torch.tensor(labels).repeat_interleave(torch.tensor(list(map(len, rows))))
        picked = source[joined := torch.cat(rows)].annotated(numbers)
        if not dataset.can_stream:
            picked = picked.held().to(device)
        else:  # On its way to a GPU, a stream is decoded by several workers.
            picked = picked.to(device) if is_streamed else picked.to(device).held()
        return picked, lambda place: dataset.name_of(source, int(joined[place]))

    tasks, previous, seen = [], start.previous, start.label
    for index, (task, rows) in enumerate(zip(pairs, chosen, strict=True), start.task):
        own_labels, numbers = [label for label, _ in task], [number for _, number in task]
        stored, trained_as = samples(dataset.train, [rows.train[n] for n in numbers], own_labels)
        test, scored_as = samples(scored, [rows.test[n] for n in numbers], own_labels)
        if dataset.paths and dataset.unsplit is None and not options.validation:
            ledger.look_for_near_copies(dataset, stored, test, (trained_as, scored_as))
        # The ledger reads every streamed sample, so a damaged file is named before training.
        test = ledger.screen(index, stored, test, start.before, (trained_as, scored_as))
        names = {label: dataset.class_names[number] for label, number in task}
        new = range(seen, max(seen, task[-1][0] + 1))
        span = range(task[0][0], task[-1][0] + 1)
        classes = span if len(span) == len(names) else tuple(names)
        previous = Task(index, classes, new, [*names.values()], stored, test, previous)
        tasks.append(previous)
        seen = new.stop
    return tasks


def domain_changes(scenario: str, tasks: int, inputs: Tensor, seed: int) -> list[Change]:
    """The permutation or rotation of each task, for its training and test samples alike."""
    generator = torch.Generator().manual_seed(seed)
    if scenario == "permuted":
        places = math.prod(inputs.shape[2 if inputs.dim() == 4 else 1 :])
        orders = (torch.randperm(places, generator=generator) for _ in range(tasks))
        return [functools.partial(_permuted, order) for order in orders]
    if inputs.dim() != 4:
        raise InputError(
            f"--scenario rotated needs images, not samples of {tuple(inputs.shape[1:])}"
        )
    angles = math.pi * torch.rand(tasks, generator=generator, dtype=torch.float64)
    return [functools.partial(rotated, angle) for angle in angles.tolist()]


def _permuted(order: Tensor, inputs: Tensor) -> Tensor:
    """Permutes the pixels, and keeps the channels of each pixel together."""
    pixels = inputs.reshape(-1, len(order))
    return pixels.index_select(1, order.to(inputs.device)).view(inputs.shape)


def rotated(angle: float, images: Tensor) -> Tensor:
    """Rotates images anticlockwise about their centre. The corners become black."""
    _, _, height, width = images.shape
    cos, sin = math.cos(angle), math.sin(angle)
    turn = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(turn, [1, 1, height, width], align_corners=False).to(images.device)
    turned = torch.empty(images.shape, dtype=images.dtype, device=images.device)
    for block, out in zip(*(x.split(_ROTATED_AT_ONCE) for x in (images, turned)), strict=True):
        values = F.grid_sample(
            block.float(), grid.expand(len(block), -1, -1, -1), align_corners=False
        )
        out.copy_(values if block.is_floating_point() else values.round_())
    return turned
