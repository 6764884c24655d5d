"""The stages of a run's data: the first data set, and one more for each --continue-from."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.dataset import Dataset, Key, keys_of
from cltrain.data.read import sources
from cltrain.data.split import history, selection
from cltrain.data.split.history import History, Ledger, Members
from cltrain.data.split.selection import Chooser
from cltrain.data.tasks import Start, Task, labels_for, split
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.run import DataOptions

FROM_PYTHON = "<tensors>"
COLUMNS = "label_column", "text_column"
_OF_PLACE, _OF_ROWS = ("dataset", "data_dir"), ("train_per_class", "test_per_class", "validation")


class Stage(TypedDict):
    """What a checkpoint holds about one data set, so that its tasks can be built again."""

    options: dict[str, Any]
    checksums: dict[str, str]
    plan: list[list[int]]
    """Each task's classes, by their numbers in the data set."""
    start: tuple[int, int]
    """The index of its first task, and of its first class."""
    form: NotRequired[dict[str, Any]]
    """How its samples are stored. Older checkpoints lack this key and those below."""
    before: NotRequired[History]
    """The run's history when it was given this data set, unless the data set was its first."""
    after: NotRequired[History]
    """In the last stage, the history with the samples of all stages."""
    labels: NotRequired[list[list[int]]]
    """The run's label for each number of the plan. Without it, all of the classes are new."""
    members: NotRequired[list[Members]]
    """Each task's samples, by which they are found again in data that has grown."""
    by_members: NotRequired[bool]
    """Whether the data set is such a later state of the one that the tasks were made from."""
    joins_copies: NotRequired[bool]
    """Whether our own splits keep the copies of a sample on one side."""
    renamed: NotRequired[dict[str, str]]
    """For each name in the data that the run does not use, the run's."""


def first(dataset: Dataset, options: DataOptions, *, tasks_given: bool) -> Stage:
    """The stage of a new run."""
    plan = selection.task_classes(dataset, options, tasks_given=tasks_given)
    return stage_of(dataset, options, plan, (0, 0))


def stage_of(
    dataset: Dataset, options: DataOptions, plan: list[list[int]], start: tuple[int, int]
) -> Stage:
    """A stage that has these tasks of the data set."""
    return Stage(
        options=stored_options(options),
        checksums=dataset.checksums(),
        plan=plan,
        start=start,
        form=dataset.format.stored(),
        joins_copies=True,
        renamed=dict(dataset.renamed),
    )


def stored_options(options: DataOptions) -> dict[str, Any]:
    """The options that say where a stage's samples come from, with an absolute path."""
    stored = {name: getattr(options, name) for name in (*_OF_PLACE, *_OF_ROWS, *COLUMNS)}
    is_named = options.dataset == FROM_PYTHON or sources.name_of(options.dataset)
    path = "data_dir" if is_named else "dataset"
    return stored | {path: findable(stored[path])}


def options_of(stage: Stage, options: DataOptions) -> DataOptions:
    """The run's options, with those that say where the stage's samples come from."""
    stored: dict[str, Any] = dict.fromkeys(COLUMNS) | stage["options"]
    return dataclasses.replace(options, **stored)


def findable(path: str) -> str:
    """The path in a format that works from any current folder."""
    return path if path.startswith("~") else str(Path(path).absolute())


def moved(stages: list[Stage], dataset: Dataset, options: DataOptions) -> list[Stage]:
    """The stages with the data's present location. Data that has changed is refused."""
    last = stages[-1]
    if changed := dataset.changed_parts(last["checksums"]):
        raise InputError(
            f"the {changed[0]} samples of {options.dataset} are not those that the run began with: "
            "give the same --dataset, or start anew with another --out"
        )
    place = {name: stored_options(options)[name] for name in _OF_PLACE}
    return [
        stage | {"options": stage["options"] | place}
        if stage["checksums"] == last["checksums"]
        else stage
        for stage in stages
    ]


def load(
    stages: list[Stage],
    latest: Dataset,
    options: DataOptions,
    device: torch.device,
    seed: int,
    *,
    forgiving: bool = False,
) -> tuple[list[Stage], list[Task]]:
    """The stages and their tasks. `forgiving` leaves out the stages whose data is gone.

    No task is scored on a sample that the run trained on before it was given that task's data.
    """
    loaded, tasks = list[Stage](), list[Task]()
    ledger, chooser, read = Ledger(records="after" not in stages[-1]), None, None
    for stage in stages:
        stage_options, before = options_of(stage, options), stage.get("before")
        joins, renamed = stage.get("joins_copies", False), stage.get("renamed", {})
        if chooser is None or read != (stage["checksums"], id(before), joins, renamed):
            try:
                is_latest = not latest.changed_parts(stage["checksums"])
                dataset = latest if is_latest else _earlier(stage, stage_options, latest.format)
            except InputError as error:
                if not forgiving:
                    raise
                notify(f"{error}. Its classes are still predicted, but their tasks are not scored")
                continue
            dataset = ledger.begin(dataset.with_names(renamed), before, joins=joins)
            chooser = Chooser(dataset, joins=joins)
            read = stage["checksums"], id(before), joins, renamed
        members = stage["members"] if stage.get("by_members") else None
        previous = tasks[-1] if tasks else None
        start = Start(*stage["start"], previous, before, stage.get("labels"), members)
        added = split(chooser, stage_options, device, seed, stage["plan"], start, ledger)
        if ledger.records and not options.changes_domain and "members" not in stage:
            stage = stage | {"members": [ledger.members[task.index] for task in added]}
        loaded.append(stage)
        tasks += added
    if ledger.records:
        loaded[-1] = loaded[-1] | {"after": ledger.close(loaded[-1].get("before"))}
    return loaded, tasks


def task_indices(stages: list[Stage]) -> list[int]:
    """The indices of the stages' tasks, which skip those whose data is gone."""
    return [stage["start"][0] + count for stage in stages for count in range(len(stage["plan"]))]


def _earlier(stage: Stage, options: DataOptions, like: SampleFormat) -> Dataset:
    if options.dataset == FROM_PYTHON:
        raise InputError("the data of earlier tasks came from Python, and is not available")
    dataset = sources.load(options, None, SampleFormat.restored(like.example, stage))
    if dataset.changed_parts(stage["checksums"]):
        raise InputError(f"{options.dataset}, the data of earlier tasks, has changed")
    return dataset


def check_names(tasks: list[Task], known: list[list[str]]) -> None:
    """Refuses tasks whose classes have other names than those that the run knows."""
    for task in tasks:
        for now, before in zip(task.names, known[task.index], strict=True):
            if now != before:
                raise InputError(f"the run's class {before} is now called {now}: name it as it was")


class NothingNew(InputError):
    """The data set has nothing that the run has not learned."""


def extended(
    earlier: list[Stage],
    names: list[str],
    dataset: Dataset,
    options: DataOptions,
    *,
    tasks_given: bool,
    refusal: str | None,
) -> list[Stage]:
    """Adds a stage for what is new in `dataset`: new classes, and new samples of known ones.

    `names` are the run's classes. `refusal` says why its method cannot learn a class again, if so.
    """
    if options.is_blurry:
        raise InputError(
            "a blurry stream is dealt as a whole, so its run cannot go on to more data"
        )
    known, keys = keys_of(names), dataset.keys
    labels = {key: label for label, key in enumerate(known)}
    old = [number for number, key in enumerate(keys) if key in labels]
    new = [number for number, key in enumerate(keys) if key not in labels]
    if old and "after" not in earlier[-1]:
        earlier = _with_history(earlier, dataset, options)
    before = earlier[-1].get("after")
    start = earlier[-1]["start"][0] + len(earlier[-1]["plan"]), len(known)
    if options.changes_domain:
        if set(keys) != labels.keys():
            raise InputError(f"a {options.scenario} run goes on only with the classes that it has")
        plan = [sorted(old, key=lambda number: labels[keys[number]])] * options.tasks[0]
        earlier = [_by_name(stage, known, dataset, options, before) for stage in earlier]
        last = stage_of(dataset, options, plan, (start[0], 0))
    else:
        here = [_count_present(stage, known, dataset) for stage in earlier]
        if new and (refusal or before is None) and all(n in (0, total) for n, total in here):
            back: list[int] = []
            earlier = [
                _by_name(stage, known, dataset, options, before) if count else stage
                for stage, (count, _) in zip(earlier, here, strict=True)
            ]
        else:
            earlier, back = _recognised(earlier, known, old, dataset, options)
        if not (new or back):
            raise NothingNew(
                f"{options.dataset} has no class that the run has not learned, and no new training "
                f"sample of {_listed(dataset, old)}"
            )
        _check_known_classes(dataset, options.dataset, old, back, refusal, before is None)
        plan = selection.task_classes(dataset, options, sorted(back + new), tasks_given=tasks_given)
        last = stage_of(dataset, options, plan, start)
        if back:
            last["labels"] = labels_for(dataset, plan, len(known), labels)
    limits.check("tasks", start[0] + len(plan), limits.TASKS)
    return [*earlier, last | {"before": before or history.empty()}]


def _with_history(earlier: list[Stage], dataset: Dataset, options: DataOptions) -> list[Stage]:
    """An older checkpoint does not list its samples, but its data may still be there to tell."""
    try:
        return load(earlier, dataset, options, torch.device("cpu"), seed=0)[0]
    except InputError:
        return earlier


def _recognised(
    earlier: list[Stage], known: list[Key], old: list[int], dataset: Dataset, options: DataOptions
) -> tuple[list[Stage], list[int]]:
    """The earlier stages, moved to this data set if it holds them, and the classes that return."""
    if not old:
        return earlier, []
    before = earlier[-1].get("after")
    chooser = Chooser(Ledger(records=False).begin(dataset, before))
    train = chooser.unseen(options, before, old).train
    back = [number for number in old if len(train[number])]
    return [found_again(stage, known, chooser, options, before) for stage in earlier], back


def found_again(
    stage: Stage, known: list[Key], chooser: Chooser, options: DataOptions, before: History | None
) -> Stage:
    """The stage, moved to the chooser's data set if that holds its samples."""
    stored, count = _with_stage_rows(stage, options), _count_present(stage, known, chooser.dataset)
    if count[0] < count[1] or "members" not in stage:
        return stage
    least = min(chooser.share_found(stored, members) for members in stage["members"])
    there = _moved_to(stage, known, chooser.dataset, stored, before)
    # A folder that has grown may also have lost some files. Its old state is gone.
    if least == 1 or (least and there["options"]["dataset"] == stage["options"]["dataset"]):
        return there | {"members": stage["members"], "by_members": True}
    return stage


def _listed(dataset: Dataset, numbers: Sequence[int]) -> str:
    return ", ".join(list(dict.fromkeys(dataset.class_names[n] for n in numbers))[:10])


def _check_known_classes(
    dataset: Dataset, name: str, old: list[int], back: list[int], refusal: str | None, blind: bool
) -> None:
    """Says what becomes of the `old` classes. `blind` is whether the run lists no samples."""
    if back and refusal:
        raise InputError(
            f"{name} has some of the classes that the run has learned ({_listed(dataset, back)}), "
            f"but {refusal}"
        )
    if back and blind:
        notify(
            f"the run's checkpoint is too old to list the samples that it trained on. If {name} "
            "has some of them, they are learned again, or scored"
        )
    if same := sorted(set(old) - set(back)):
        message = (
            f"{len({dataset.keys[n] for n in same})} classes of {name} ({_listed(dataset, same)}) "
            "are taken as those that the run has learned, and are not learned again"
        )
        reason = refusal or (None if blind else "they have no new training samples")
        notify(f"{message}, since {reason}" if reason else message)


def labels_of(stage: Stage) -> list[list[int]]:
    """Each task's classes, by the run's numbers."""
    if "labels" in stage:
        return stage["labels"]
    first = stage["start"][1]
    labels: list[list[int]] = []
    for task in stage["plan"]:
        if labels and task == stage["plan"][0]:  # The same classes come in a new domain.
            labels.append(labels[0])
        else:
            labels.append(list(range(first, first + len(task))))
            first += len(task)
    return labels


def _count_present(stage: Stage, known: list[Key], dataset: Dataset) -> tuple[int, int]:
    """How many of the stage's classes the data set has, and how many there are."""
    wanted = {known[label] for task in labels_of(stage) for label in task}
    return len(wanted.intersection(dataset.keys)), len(wanted)


def _with_stage_rows(stage: Stage, options: DataOptions) -> DataOptions:
    return dataclasses.replace(options, **{name: stage["options"][name] for name in _OF_ROWS})


def _moved_to(
    stage: Stage, known: list[Key], dataset: Dataset, options: DataOptions, before: History | None
) -> Stage:
    """The stage's tasks, with the same classes of another data set."""
    numbers: dict[Key, list[int]] = {}
    for number, key in enumerate(dataset.keys):
        numbers.setdefault(key, []).append(number)
    plan, labels = [], []
    for task in labels_of(stage):
        pairs = [(n, label) for label in dict.fromkeys(task) for n in numbers[known[label]]]
        plan.append([number for number, _ in pairs])
        labels.append([label for _, label in pairs])
    moved = stage_of(dataset, options, plan, stage["start"])
    return moved | {"labels": labels, "before": before or history.empty()}


def _by_name(
    stage: Stage, known: list[Key], dataset: Dataset, options: DataOptions, before: History | None
) -> Stage:
    """The stage's tasks, with all samples that this data set has of their classes."""
    if before is None and dataset.changed_parts(stage["checksums"]):
        notify(
            f"{options.dataset} has changed, and the run's checkpoint is too old to list the "
            "samples that it trained on. If the samples of its classes have changed, some of "
            "those may now be scored"
        )
    return _moved_to(stage, known, dataset, _with_stage_rows(stage, options), before)
