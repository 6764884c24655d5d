"""The tasks on which a method on frozen features gathers its statistics again, from nothing."""

import dataclasses
import warnings

import torch

from cltrain.data import continuing, history, order, stages
from cltrain.data.corrections import Review, Source
from cltrain.data.stages import Stage
from cltrain.data.tasks import Task
from cltrain.errors import InputError, Notice


def load(
    review: Review, device: torch.device, *, tasks_given: bool
) -> tuple[list[Stage], list[Task]]:
    """The stages and tasks of all data as it is now. A held-out sample stays held out."""
    _check_at_hand(review)
    *others, given = review.sources
    sides = review.stages[-1]["after"]
    before = history.empty() | {"train_side": sides["train_side"], "test_side": sides["test_side"]}
    loaded: list[Stage] = []
    tasks: list[Task] = []
    for source in review.sources:
        config, dataset = source.config, source.dataset
        if source in others:  # These options are for what is new.
            config = dataclasses.replace(
                config, tasks=(1,), class_order=(), class_seed=None, increment=None
            )
        splits = tasks_given and source is given
        if not loaded:
            plan = _as_before(review, dataclasses.replace(source, config=config), splits)
            wanted = [stages.stage_of(dataset, config, plan, (0, 0)) | {"before": before}]
        else:
            names = [name for task in tasks for name in task.new_names]
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", Notice)
                    wanted = continuing.extended(
                        loaded, names, dataset, config, tasks_given=splits, refusal=None
                    )
            except continuing.NothingNew:
                continue
        loaded, tasks = stages.load(wanted, dataset, config, device)
    return loaded, tasks


def _as_before(review: Review, source: Source, tasks_given: bool) -> list[list[int]]:
    """Each known class goes to the task that first had it, and the new ones come last."""
    dataset, homes = source.dataset, dict[str, int]()
    if dataset.tasks:
        return order.plan(dataset, source.config, tasks_given=False)
    earlier = [task for stage in review.stages for task in continuing.labels_of(stage)]
    for index, labels in enumerate(earlier):
        for label in labels:
            homes.setdefault(review.names[label], index)
    plan: list[list[int]] = [[] for _ in earlier]
    new: list[int] = []
    for number, name in enumerate(dataset.class_names):
        (plan[homes[name]] if name in homes else new).append(number)
    later = order.plan(dataset, source.config, new, tasks_given=tasks_given) if new else []
    return [task for task in plan if task] + later


def _check_at_hand(review: Review) -> None:
    missing = set(review.stages[-1]["after"]["trained"].tolist()) - review.removed
    for source in review.sources:
        missing -= source.places.keys()
    if missing:
        raise InputError(
            f"{review.changes or 'a class has another name'}. Its classes can be learned again, "
            f"but {len(missing)} of its other samples are not at hand: give a --dataset that has "
            "them too"
        )
    for sample, line in review.relabelled.items():
        holders = [source for source in review.sources if sample in source.places]
        for other in holders[:-1]:
            if other.classes_of(sample) != holders[-1].classes_of(sample):
                raise InputError(
                    f"{line}, but {other.name_of(sample)} and {holders[-1].name_of(sample)} are "
                    "one sample with different labels: correct or remove the wrong one"
                )
