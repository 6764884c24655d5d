"""Class-IL and Task-IL accuracy, from one pass over each task."""

from collections.abc import Sequence

import torch

from cltrain.data.tasks import Task
from cltrain.strategies.base import Strategy


@torch.no_grad()
def evaluate(strategy: Strategy, tasks: Sequence[Task], batch_size: int) -> dict[str, list[float]]:
    """Percentages on each task. Class-IL chooses among the classes of all of `tasks`."""
    strategy.model.eval()
    rows: dict[str, list[float]] = {"class_il": [], "task_il": []}
    for task in tasks:
        choices = [range(tasks[-1].classes.stop), task.classes]
        correct = torch.zeros(2, dtype=torch.int64, device=task.test.labels.device)
        for inputs, labels in task.test.batches(batch_size):
            predictions = strategy.predict(strategy.transform.plain(inputs), choices)
            correct += (torch.stack(predictions) == labels).sum(1)
        for row, count in zip(rows.values(), correct.tolist(), strict=True):
            row.append(100 * count / len(task.test))
    return rows
