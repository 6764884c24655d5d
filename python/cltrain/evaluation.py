"""Class-IL and Task-IL accuracy, from one pass over each task."""

from collections.abc import Sequence

import torch

from cltrain.collapse import Collapse
from cltrain.data.tasks import Task
from cltrain.strategies.base import Strategy


@torch.no_grad()
def evaluate(
    strategy: Strategy, tasks: Sequence[Task], batch_size: int
) -> tuple[dict[str, list[float]], Collapse]:
    """Percentages on each task. Class-IL chooses among the classes of all of `tasks`."""
    strategy.model.eval()
    network, seen = strategy.network, range(tasks[-1].classes.stop)
    collapse = Collapse(len(seen), 0 if network.head is None else network.head.in_features)
    rows: dict[str, list[float]] = {"class_il": [], "task_il": []}
    for task in tasks:
        correct = torch.zeros(2, dtype=torch.int64, device=task.test.labels.device)
        for inputs, labels in task.test.batches(batch_size):
            outputs = network(strategy.transform.plain(inputs))
            predictions = torch.stack(strategy.predict(outputs, [seen, task.classes]))
            correct += (predictions == labels).sum(1)
            collapse.add(outputs.features, labels)
        for row, count in zip(rows.values(), correct.tolist(), strict=True):
            row.append(100 * count / len(task.test))
    return rows, collapse
