"""How near the features are to neural collapse, and how far they have moved since their task."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.nn.geometry import etf_basis, etf_vertices


class Collapse:
    """Measures neural collapse. It gathers normalised features class by class, on the CPU.

    Args:
        classes: how many classes the labels count.
    """

    def __init__(self, classes: int) -> None:
        self.sums = torch.zeros(classes, 0, dtype=torch.float64)
        self.counts = torch.zeros(classes, dtype=torch.int64)
        self.squares = 0.0

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Takes a batch of features [batch, width] with their labels."""
        unit, labels = F.normalize(features.detach().cpu().double()), labels.cpu()
        if not self.counts.any():
            self.sums = unit.new_zeros(len(self.counts), unit.shape[1])
        self.sums.index_add_(0, labels, unit)
        self.counts += labels.bincount(minlength=len(self.counts))
        self.squares += float(unit.square().sum())

    def measures(
        self, etf: Tensor | None = None, earlier_etf: Tensor | None = None
    ) -> dict[str, float | None]:
        """The variance within classes over that between them, and three means of 1 − cosine.

        `nearest_etf_distance` is from the centred class means to the ETF nearest to them,
        `etf_distance` from them to the vertices `etf`, and `vertex_drift` from `earlier_etf` to
        `etf`. What is undefined is None.
        """
        if not self.counts.any():
            raise ValueError("there are no features to measure: call add first")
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
                nearest = _apart(centred, etf_vertices(etf_basis(means)))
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


class FeatureShift:
    """Measures how far each task's normalised features have moved since the task ended.

    Args:
        first: what it keeps of each task, on the CPU. It fills this dictionary in place, so saving
            that saves its state.
    """

    MOST_SAMPLES = 256
    """So many evenly spaced samples of a task are enough for a mean, and take little memory."""

    def __init__(self, first: dict[int, Tensor] | None = None) -> None:
        self.first = {} if first is None else first

    def remember(self, task: int, features: Tensor) -> None:
        """Keeps the features [samples, width] of a task that has just ended."""
        self.first[task] = self._units(features)

    def measure(
        self, tasks: Sequence[int], features: Tensor, sizes: Sequence[int]
    ) -> list[float | None]:
        """For each task, the mean distance of its normalised features from the remembered ones.

        It is None for a task that was not remembered, or whose samples or width have changed.

        Args:
            tasks: the tasks' numbers.
            features: those of the same samples as before, one task after another.
            sizes: each task's number of rows.
        """
        if len(features) <= self.MOST_SAMPLES:  # Many small tasks then share each call.
            parts = list(self._units(features).split(list(sizes)))
        else:
            parts = list(map(self._units, features.split(list(sizes))))
        now = {
            task: rows
            for task, rows in zip(tasks, parts, strict=True)
            if task in self.first and self.first[task].shape == rows.shape and rows.numel()
        }
        if not now:
            return [None] * len(tasks)
        moves = torch.cat(list(now.values())) - torch.cat([self.first[task] for task in now])
        lengths = torch.tensor([rows.shape[0] for rows in now.values()])
        means = torch.segment_reduce(moves.norm(dim=1), "mean", lengths=lengths).tolist()
        return list(map(dict(zip(now, means, strict=True)).get, tasks))

    def _units(self, features: Tensor) -> Tensor:
        step = max(1, -(-len(features) // self.MOST_SAMPLES))
        return F.normalize(features.detach()[::step].cpu().float())
