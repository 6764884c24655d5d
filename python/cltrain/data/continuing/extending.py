"""The stages of a run that is given one more data set, by --continue-from."""

import dataclasses
from collections.abc import Sequence

import torch

from cltrain.data.continuing import stages
from cltrain.data.continuing.stages import OPTIONS, Stage
from cltrain.data.dataset import Dataset, Key, keys_of
from cltrain.data.split import class_order, history
from cltrain.data.split.history import History, Ledger
from cltrain.data.split.selection import Chooser
from cltrain.data.tasks import labels_for
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.run import Config


class NothingNew(InputError):
    """The data set has nothing that the run has not learned."""


def extended(
    earlier: list[Stage],
    names: list[str],
    dataset: Dataset,
    config: Config,
    *,
    tasks_given: bool,
    refusal: str | None,
) -> list[Stage]:
    """Adds a stage for what is new in `dataset`: new classes, and new samples of known ones.

    `names` are the run's classes. `refusal` says why its method cannot learn a class again, if so.
    """
    if config.is_blurry:
        raise InputError(
            "a blurry stream is dealt as a whole, so its run cannot go on to more data"
        )
    known, keys = keys_of(names), dataset.keys
    labels = {key: label for label, key in enumerate(known)}
    old = [number for number, key in enumerate(keys) if key in labels]
    new = [number for number, key in enumerate(keys) if key not in labels]
    if old and "after" not in earlier[-1]:
        earlier = _with_history(earlier, dataset, config)
    before = earlier[-1].get("after")
    start = earlier[-1]["start"][0] + len(earlier[-1]["plan"]), len(known)
    if config.changes_domain:
        if set(keys) != labels.keys():
            raise InputError(f"a {config.scenario} run goes on only with the classes that it has")
        plan = [sorted(old, key=lambda number: labels[keys[number]])] * config.tasks[0]
        earlier = [_by_name(stage, known, dataset, config, before) for stage in earlier]
        last = stages.stage_of(dataset, config, plan, (start[0], 0))
    else:
        here = [_count_present(stage, known, dataset) for stage in earlier]
        if new and (refusal or before is None) and all(n in (0, total) for n, total in here):
            back: list[int] = []
            earlier = [
                _by_name(stage, known, dataset, config, before) if count else stage
                for stage, (count, _) in zip(earlier, here, strict=True)
            ]
        else:
            earlier, back = _recognised(earlier, known, old, dataset, config)
        _check_news(dataset, config, old, back, bool(new), refusal, before is None)
        plan = class_order.plan(dataset, config, sorted(back + new), tasks_given=tasks_given)
        last = stages.stage_of(dataset, config, plan, start)
        if back:
            last["labels"] = labels_for(dataset, plan, len(known), labels)
    limits.check("tasks", start[0] + len(plan), limits.TASKS)
    return [*earlier, last | {"before": before or history.empty()}]


def _with_history(earlier: list[Stage], dataset: Dataset, config: Config) -> list[Stage]:
    """An older checkpoint does not list its samples, but its data may still be there to tell."""
    try:
        return stages.load(earlier, dataset, config, torch.device("cpu"))[0]
    except InputError:
        return earlier


def _recognised(
    earlier: list[Stage], known: list[Key], old: list[int], dataset: Dataset, config: Config
) -> tuple[list[Stage], list[int]]:
    """The earlier stages, moved to this data set if it holds them, and the classes that return."""
    if not old:
        return earlier, []
    before = earlier[-1].get("after")
    chooser = Chooser(Ledger(records=False).begin(dataset, before))
    train = chooser.unseen(config, before, old).train
    back = [number for number in old if len(train[number])]
    return [found_again(stage, known, chooser, config, before) for stage in earlier], back


def found_again(
    stage: Stage, known: list[Key], chooser: Chooser, config: Config, before: History | None
) -> Stage:
    """The stage, moved to the chooser's data set if that holds its samples."""
    stored, count = _stage_config(stage, config), _count_present(stage, known, chooser.dataset)
    if count[0] < count[1] or "members" not in stage:
        return stage
    least = min(min(chooser.shares_found(stored, members)) for members in stage["members"])
    there = _on(stage, known, chooser.dataset, stored, before)
    # A folder that has grown may also have lost some files. Its old state is gone.
    if least == 1 or (least and there["options"]["dataset"] == stage["options"]["dataset"]):
        return there | {"members": stage["members"], "by_members": True}
    return stage


def _check_news(
    dataset: Dataset,
    config: Config,
    old: list[int],
    back: list[int],
    has_new: bool,
    refusal: str | None,
    is_blind: bool,
) -> None:
    """Refuses data with nothing to learn, and tells the user what becomes of the known classes."""

    def listed(numbers: Sequence[int]) -> str:
        return ", ".join(list(dict.fromkeys(dataset.class_names[n] for n in numbers))[:10])

    if not has_new and not back:
        raise NothingNew(
            f"{config.dataset} has no class that the run has not learned, and no new training "
            f"sample of {listed(old)}"
        )
    if back and refusal:
        raise InputError(
            f"{config.dataset} has some of the classes that the run has learned ({listed(back)}), "
            f"but {refusal}"
        )
    if back and is_blind:
        notify(
            f"the run's checkpoint is too old to list the samples that it trained on. If "
            f"{config.dataset} has some of them, they are learned again, or scored"
        )
    if same := sorted(set(old) - set(back)):
        message = (
            f"{len({dataset.keys[n] for n in same})} classes of {config.dataset} ({listed(same)}) "
            "are taken as those that the run has learned, and are not learned again"
        )
        if refusal:
            notify(f"{message}, since {refusal}")
        else:
            notify(message if is_blind else f"{message}, since they have no new training samples")


def labels_of(stage: Stage) -> list[list[int]]:
    """Each task's classes, by the run's numbers."""
    if "labels" in stage:
        return stage["labels"]
    first = stage["start"][1]
    labels: list[list[int]] = []
    for task in stage["plan"]:
        is_new_domain = bool(labels) and task == stage["plan"][0]
        labels.append(
            labels[0] if is_new_domain else list(range(first, first := first + len(task)))
        )
    return labels


def _count_present(stage: Stage, known: list[Key], dataset: Dataset) -> tuple[int, int]:
    """How many of the stage's classes the data set has, and how many there are."""
    wanted = {known[label] for task in labels_of(stage) for label in task}
    return len(wanted.intersection(dataset.keys)), len(wanted)


def _stage_config(stage: Stage, config: Config) -> Config:
    return dataclasses.replace(config, **{name: stage["options"][name] for name in OPTIONS[2:]})


def _on(
    stage: Stage, known: list[Key], dataset: Dataset, config: Config, before: History | None
) -> Stage:
    """The stage's tasks, with the same classes of another data set."""
    numbers: dict[Key, list[int]] = {}
    for number, key in enumerate(dataset.keys):
        numbers.setdefault(key, []).append(number)
    tasks = [
        [(number, label) for label in dict.fromkeys(task) for number in numbers[known[label]]]
        for task in labels_of(stage)
    ]
    plan, labels = ([[pair[side] for pair in task] for task in tasks] for side in (0, 1))
    moved = stages.stage_of(dataset, config, plan, stage["start"])
    return moved | {"labels": labels, "before": before or history.empty()}


def _by_name(
    stage: Stage, known: list[Key], dataset: Dataset, config: Config, before: History | None
) -> Stage:
    """The stage's tasks, with all samples that this data set has of their classes."""
    if before is None and dataset.changed_parts(stage["checksums"]):
        notify(
            f"{config.dataset} has changed, and the run's checkpoint is too old to list the "
            "samples that it trained on. If the samples of its classes have changed, some of "
            "those may now be scored"
        )
    return _on(stage, known, dataset, _stage_config(stage, config), before)
