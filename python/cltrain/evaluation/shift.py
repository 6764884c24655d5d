"""How far a task's features have moved since it was learned."""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_SAMPLES = 256
"""So many samples of each task are enough for a mean, and take little memory."""


class FeatureShift:
    """Compares each task's features with those in `first`, which it fills as tasks are learned."""

    def __init__(self, first: dict[int, Tensor]) -> None:
        self.first = first

    def measure(self, tasks: list[int], features: Tensor, sizes: list[int]) -> list[float | None]:
        """For each task, the mean distance of its normalised features from the first ones.

        Several tasks together must not have more than `MOST_SAMPLES` rows.
        """
        unit = F.normalize(features[:: -(-len(features) // MOST_SAMPLES)].float())
        sizes = sizes if tasks[1:] else [len(unit)]
        if any(task not in self.first for task in tasks):
            for task, rows in zip(tasks, unit.split(sizes), strict=True):
                self.first.setdefault(task, rows)
        first = [self.first[task] for task in tasks]
        # A continued run may score a task on more samples than it had.
        if not unit.shape[1] or [rows.shape[0] for rows in first] != sizes:
            return [None] * len(tasks)
        distances = (unit - torch.cat(first)).norm(dim=1)
        if not tasks[1:]:
            return [float(distances.mean())]
        return torch.segment_reduce(distances, "mean", lengths=torch.tensor(sizes)).tolist()
