"""The stages of a run's data: the first data set, and one more for each --continue-from."""

import dataclasses
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from cltrain.data.convert.sample_format import Form
from cltrain.data.dataset import Dataset
from cltrain.data.read import sources
from cltrain.data.split import class_order
from cltrain.data.split.history import History, Ledger, Members
from cltrain.data.split.selection import Chooser
from cltrain.data.tasks import Start, Task, split
from cltrain.errors import InputError, notify
from cltrain.options.run import Config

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


def first(dataset: Dataset, config: Config, *, tasks_given: bool) -> Stage:
    """The stage of a new run."""
    return stage_of(
        dataset, config, class_order.plan(dataset, config, tasks_given=tasks_given), (0, 0)
    )


def stage_of(
    dataset: Dataset, config: Config, plan: list[list[int]], start: tuple[int, int]
) -> Stage:
    """A stage that has these tasks of the data set."""
    options = {name: getattr(config, name) for name in OPTIONS}
    options["label_column"] = config.label_column
    named = config.dataset == FROM_PYTHON or sources.name_of(config.dataset)
    for name in ["data_dir"] if named else ["dataset"]:
        options[name] = findable(options[name])
    return Stage(
        options=options,
        checksums=dataset.checksums(),
        plan=plan,
        start=start,
        form=dataset.form.stored(),
        joins_copies=True,
        renamed=dict(dataset.renamed),
    )


def config_of(stage: Stage, config: Config) -> Config:
    """The run's options, with those that say where the stage's samples come from."""
    options: dict[str, Any] = {"label_column": None} | stage["options"]
    return dataclasses.replace(config, **options)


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
    where = stage_of(dataset, config, [], (0, 0))["options"]
    place = {name: where[name] for name in ("dataset", "data_dir")}
    return [
        stage | {"options": stage["options"] | place}
        if stage["checksums"] == last["checksums"]
        else stage
        for stage in stages
    ]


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
    ledger, chooser, read = Ledger(records="after" not in stages[-1]), None, None
    for stage in stages:
        stage_config, before = config_of(stage, config), stage.get("before")
        joins, renamed = stage.get("joins_copies", False), stage.get("renamed", {})
        if chooser is None or read != (stage["checksums"], id(before), joins, renamed):
            try:
                is_latest = not latest.changed_parts(stage["checksums"])
                dataset = latest if is_latest else _earlier(stage, stage_config, latest.form)
            except InputError as error:
                if not forgiving:
                    raise
                notify(f"{error}. Past classes are still predicted, but their tasks are not scored")
                return load(stages[-1:], latest, config, device)
            dataset = ledger.begin(dataset.with_names(renamed), before, joins=joins)
            chooser = Chooser(dataset, joins=joins)
            read = stage["checksums"], id(before), joins, renamed
        members = stage["members"] if stage.get("by_members") else None
        previous = tasks[-1] if tasks else None
        start = Start(*stage["start"], previous, before, stage.get("labels"), members)
        tasks += split(chooser, stage_config, device, stage["plan"], start, ledger)
    if ledger.records:
        if not config.changes_domain:
            stages = [_with_members(stage, ledger) for stage in stages]
        stages = [*stages[:-1], stages[-1] | {"after": ledger.close(stages[-1].get("before"))}]
    return stages, tasks


def _with_members(stage: Stage, ledger: Ledger) -> Stage:
    indices = range(stage["start"][0], stage["start"][0] + len(stage["plan"]))
    return (
        stage if "members" in stage else stage | {"members": [ledger.members[i] for i in indices]}
    )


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
