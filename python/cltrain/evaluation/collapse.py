"""How near the features are to neural collapse. A measure that is undefined is None."""

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck


class Collapse:
    """Gathers the normalised features of the scored samples, class by class."""

    def __init__(self, classes: int, width: int) -> None:
        self.sums = torch.zeros(classes, width, dtype=torch.float64)
        self.counts = torch.zeros(classes, dtype=torch.int64)
        self.squares = 0.0

    def add(self, features: Tensor, labels: Tensor) -> None:
        unit, labels = F.normalize(features.cpu().double()), labels.cpu()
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
            if etf is not None:
                distance = _apart(centred, etf.cpu()[present])
        if etf is not None and earlier_etf is not None:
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
