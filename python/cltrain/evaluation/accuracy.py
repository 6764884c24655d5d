"""Accuracy and the measures of the features, from one pass over each task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.evaluation.collapse import Collapse
from cltrain.evaluation.shift import FeatureShift
from cltrain.strategy.base import Strategy, predictions
from cltrain.strategy.classify import best_within


@torch.no_grad()
def evaluate(
    strategy: Strategy, tasks: Sequence[Task], batch_size: int, shift: FeatureShift
) -> tuple[dict[str, list[Any]], Collapse]:
    """A figure for each task, by measure. Class-IL chooses among the classes of all of `tasks`."""
    network, seen = strategy.network, range(tasks[-1].classes.stop)
    collapse = Collapse(len(seen), 0 if network.head is None else network.head.in_features)
    rows: dict[str, list[Any]] = {"class_il": [], "task_il": [], "routing": [], "feature_shift": []}
    for task in tasks:
        classes, parts = [], []
        for outputs in strategy.outputs(task.test, batch_size):
            classes.append(torch.stack(predictions(strategy, outputs, [seen, task.classes])))
            parts.append(outputs.features.cpu())
        features = torch.cat(parts)
        for measure, value in percentages(list(torch.cat(classes, 1)), task).items():
            rows[measure].append(value)
        rows["feature_shift"].append(shift.measure(task.index, features))
        collapse.add(features, task.test.labels)
    return rows, collapse


def percentages(predicted: Sequence[Tensor], task: Task) -> dict[str, float]:
    """From the task's test predictions among all classes, and among its own."""
    (among_all, within_task), labels, classes = predicted, task.test.labels, task.classes
    hits = {
        "class_il": among_all == labels,
        "task_il": within_task == labels,
        "routing": (among_all >= classes.start) & (among_all < classes.stop),
    }
    return {measure: 100 * int(hit.sum()) / len(labels) for measure, hit in hits.items()}


@torch.no_grad()
def evaluate_ahead(strategy: Strategy, task: Task, batch_size: int) -> dict[str, float]:
    """The accuracies on a task that has not been learned yet, for forward transfer."""
    allowed = range(task.classes.stop), task.classes
    logits = torch.cat([outputs.logits for outputs in strategy.outputs(task.test, batch_size)])
    scores = percentages(best_within(logits, allowed), task)
    return {kind: scores[kind] for kind in ("class_il", "task_il")}
