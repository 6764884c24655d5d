"""The stages of a run's data: the first data set, and one more for each --continue-from."""

import dataclasses
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from cltrain.config import limits
from cltrain.config.options import Config
from cltrain.data import history, order, sources
from cltrain.data.dataset import Dataset
from cltrain.data.form import Form
from cltrain.data.history import History, Ledger
from cltrain.data.tasks import Start, Task, split
from cltrain.errors import InputError, notify

FROM_PYTHON = "<tensors>"
OPTIONS = ("dataset", "data_dir", "train_per_class", "test_per_class", "validation")
"""The options that say where a stage's samples come from."""


class Stage(TypedDict):
    """What a checkpoint holds about one data set, so that its tasks can be built again."""

    options: dict[str, Any]
    checksums: dict[str, str]
    plan: list[list[int]]
    """Each task's classes, by their numbers in the data set."""
    start: tuple[int, int]
    """The index of its first task, and of its first class."""
    form: NotRequired[dict[str, Any]]
    """How its samples are stored. Older checkpoints lack this key and the two below."""
    before: NotRequired[History]
    """The run's history when it was given this data set, unless the data set was its first."""
    after: NotRequired[History]
    """In the last stage, the history with the samples of all stages."""


def first(dataset: Dataset, config: Config, *, tasks_given: bool) -> Stage:
    """The stage of a new run."""
    return _stage(dataset, config, order.plan(dataset, config, tasks_given=tasks_given), (0, 0))


def _stage(
    dataset: Dataset, config: Config, plan: list[list[int]], start: tuple[int, int]
) -> Stage:
    options = {name: getattr(config, name) for name in OPTIONS}
    named = config.dataset == FROM_PYTHON or sources.name_of(config.dataset)
    for name in ["data_dir"] if named else ["dataset"]:
        options[name] = findable(options[name])
    return Stage(
        options=options,
        checksums=dataset.checksums(),
        plan=plan,
        start=start,
        form=dataset.form.stored(),
    )


def findable(path: str) -> str:
    """The path in a form that works from any current folder."""
    return path if path.startswith("~") else str(Path(path).absolute())


def moved(stages: list[Stage], dataset: Dataset, config: Config) -> list[Stage]:
    """The stages with the data's present location. Data that has changed is refused."""
    last = stages[-1]
    if changed := dataset.changed_parts(last["checksums"]):
        raise InputError(
            f"the {changed[0]} samples of {config.dataset} are not those that the run began with: "
            "give the same --dataset, or start anew with another --out"
        )
    where = _stage(dataset, config, [], (0, 0))["options"]
    place = {name: where[name] for name in ("dataset", "data_dir")}
    return [
        stage | {"options": stage["options"] | place}
        if stage["checksums"] == last["checksums"]
        else stage
        for stage in stages
    ]


def extended(
    stages: list[Stage],
    known: list[list[str]],
    dataset: Dataset,
    config: Config,
    *,
    tasks_given: bool,
) -> list[Stage]:
    """Adds a stage for the new classes of `dataset`. `known` has each earlier task's names."""
    numbers = {name: number for number, name in enumerate(dataset.class_names)}
    learned = {name for names in known for name in names}
    new = [number for number, name in enumerate(dataset.class_names) if name not in learned]
    if config.scenario != "classes":
        if numbers.keys() != learned:
            raise InputError(f"a {config.scenario} run goes on only with the classes that it has")
        plan, start = [[numbers[name] for name in known[0]]] * config.tasks[0], (len(known), 0)
    elif not new:
        raise InputError(
            f"{config.dataset} has no class that the run has not learned: new classes need names "
            f"or labels other than {', '.join(list(numbers)[:10])}"
        )
    else:
        plan = order.plan(dataset, config, new, tasks_given=tasks_given)
        start = len(known), sum(map(len, known))
    limits.check("tasks", len(known) + len(plan), limits.TASKS)
    earlier, before = [], stages[-1].get("after")
    for stage in stages:
        names = known[stage["start"][0] :][: len(stage["plan"])]
        here = [name for task in names for name in task if name in numbers]
        if len(here) == sum(map(len, names)):  # as when a class's folder was added to the others
            stored = dataclasses.replace(config, **{n: stage["options"][n] for n in OPTIONS[2:]})
            if before is None and dataset.changed_parts(stage["checksums"]):
                notify(
                    f"{config.dataset} has changed, and the run's checkpoint is too old to list "
                    "the samples that it trained on. If the samples of its classes have changed, "
                    "some of those may now be scored"
                )
            stage = _stage(
                dataset, stored, [[numbers[n] for n in task] for task in names], stage["start"]
            )
            stage["before"] = before or history.empty()
        elif here:
            raise InputError(
                f"{config.dataset} has some of the classes that the run has learned "
                f"({', '.join(here[:10])}): give new classes new names, and include all of the "
                "old ones or none"
            )
        earlier.append(stage)
    if config.scenario == "classes" and (old := [name for name in numbers if name in learned]):
        message = (
            f"{len(old)} classes of {config.dataset} ({', '.join(old[:10])}) are taken as those "
            "that the run has learned: they are scored on its samples, and not learned again"
        )
        notify(message)
    return [*earlier, _stage(dataset, config, plan, start) | {"before": before or history.empty()}]


def load(
    stages: list[Stage],
    latest: Dataset,
    config: Config,
    device: torch.device,
    *,
    forgiving: bool = False,
) -> tuple[list[Stage], list[Task]]:
    """The stages and their tasks. If earlier data is gone, `forgiving` keeps only the last.

    No task is scored on a sample that the run trained on before it was given that task's data.
    """
    tasks: list[Task] = []
    ledger = Ledger(records="after" not in stages[-1])
    for stage in stages:
        stage_config = dataclasses.replace(config, **stage["options"])
        try:
            is_latest = not latest.changed_parts(stage["checksums"])
            dataset = latest if is_latest else _earlier(stage, stage_config, latest.form)
        except InputError as error:
            if not forgiving:
                raise
            notify(f"{error}. Past classes are still predicted, but their tasks are not scored")
            return load(stages[-1:], latest, config, device)
        dataset = ledger.begin(dataset, stage.get("before"))
        start = Start(*stage["start"], *tasks[-1:])
        tasks += split(dataset, stage_config, device, stage["plan"], start, ledger)
    if ledger.records:
        stages = [*stages[:-1], stages[-1] | {"after": ledger.close()}]
    return stages, tasks


def _earlier(stage: Stage, config: Config, like: Form) -> Dataset:
    if config.dataset == FROM_PYTHON:
        raise InputError("the data of earlier tasks came from Python, and is not available")
    dataset = sources.load(config, None, Form.restored(like.example, stage))
    if dataset.changed_parts(stage["checksums"]):
        raise InputError(f"{config.dataset}, the data of earlier tasks, has changed")
    return dataset


def check_names(tasks: list[Task], known: list[list[str]]) -> None:
    """Refuses tasks whose classes have other names than those that the run knows."""
    for task in tasks:
        for now, before in zip(task.names, known[task.index], strict=True):
            if now != before:
                raise InputError(f"the run's class {before} is now called {now}: name it as it was")
