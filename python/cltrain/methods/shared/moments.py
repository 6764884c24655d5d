"""Each class's mean and covariance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ClassMoments(NamedTuple):
    """For each class its count, its mean and its scatter, which takes d² numbers."""

    counts: Tensor
    means: Tensor
    scatters: Tensor

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "ClassMoments":
        """The moments of no class."""
        return cls(*(torch.zeros(0, *[width] * n, device=device) for n in range(3)))

    def added(self, features: Tensor, labels: Tensor, classes: int) -> "ClassMoments":
        """The moments of so many classes, with these samples too."""
        grown = classes - len(self.counts)
        counts, means, scatters = (
            F.pad(part, (0, 0) * (part.dim() - 1) + (0, grown)) for part in self
        )
        for label in labels.unique().tolist():
            rows = features[labels == label]
            centred, shift = rows - rows.mean(0), rows.mean(0) - means[label]
            share = len(rows) / (counts[label] + len(rows))
            scatters[label] += centred.T @ centred + counts[label] * share * shift.outer(shift)
            means[label] += share * shift
            counts[label] += len(rows)
        return ClassMoments(counts, means, scatters)

    def covariance(self, label: int) -> Tensor:
        """One class's unbiased covariance, in float64 on the CPU."""
        return (self.scatters[label] / (self.counts[label] - 1).clamp(min=1)).cpu().double()
