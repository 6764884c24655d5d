"""How near the features are to neural collapse, and how far they have moved since their task."""

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck


class Collapse:
    """Gathers the normalised features of the scored samples, class by class."""

    def __init__(self, classes: int) -> None:
        self.sums = torch.zeros(classes, 0, dtype=torch.float64)
        self.counts = torch.zeros(classes, dtype=torch.int64)
        self.squares = 0.0

    def add(self, features: Tensor, labels: Tensor) -> None:
        unit, labels = F.normalize(features.cpu().double()), labels.cpu()
        if not self.counts.any():
            self.sums = unit.new_zeros(len(self.counts), unit.shape[1])
        self.sums.index_add_(0, labels, unit)
        self.counts += labels.bincount(minlength=len(self.counts))
        self.squares += float(unit.square().sum())

    def measures(self, etf: Tensor | None, earlier_etf: Tensor | None) -> dict[str, float | None]:
        present = self.counts.nonzero().flatten()
        counts = self.counts[present]
        means = self.sums[present] / counts[:, None]
        centred = means - means.mean(0)
        within = (self.squares - float(counts.double() @ means.square().sum(1))) / int(counts.sum())
        between = float(centred.square().sum(1).mean())
        spread = nearest = distance = drift = None
        if between > 1e-20:
            spread = max(within, 0) / between
            if len(means) <= means.shape[1]:
                nearest = _apart(centred, ck.etf_vertices(ck.etf_basis(means)))
            if etf is not None and etf.shape[1] == means.shape[1]:
                distance = _apart(centred, etf.cpu()[present])
        if etf is not None and earlier_etf is not None and etf.shape[1] == earlier_etf.shape[1]:
            drift = _apart(earlier_etf, etf[: len(earlier_etf)])
        return {
            "within_class_spread": spread,
            "nearest_etf_distance": nearest,
            "etf_distance": distance,
            "vertex_drift": drift,
        }


def _apart(first: Tensor, second: Tensor) -> float:
    """The mean over rows of 1 − cosine."""
    return max(
        0.0, 1 - float(F.cosine_similarity(first.cpu().double(), second.cpu().double()).mean())
    )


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
        # A continued run may score a task on more samples than it had, and features may widen.
        if not unit.shape[1] or [rows.shape for rows in first] != [
            (n, unit.shape[1]) for n in sizes
        ]:
            return [None] * len(tasks)
        distances = (unit - torch.cat(first)).norm(dim=1)
        if not tasks[1:]:
            return [float(distances.mean())]
        return torch.segment_reduce(distances, "mean", lengths=torch.tensor(sizes)).tolist()
