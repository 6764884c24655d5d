"""A Gaussian for each class, from a stream of features.

The scatter of some features is Σ (x − μ)(x − μ)ᵀ, of shape [d, d]: their covariance before it is
divided by a count.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.nn.buffers import Growing


class ClassGaussians(Growing):
    """Each class's count, mean and scatter. Any order and any batches give the result of one fit.

    Args:
        width: d, the number of features.
        shared: whether all classes pool one scatter, of [d, d]. Otherwise it is [classes, d, d].
        dtype: of the statistics.
    """

    growing: ClassVar[Mapping[str, int]] = {"counts": 0, "means": 0, "scatter": 0}
    counts: Tensor
    means: Tensor
    scatter: Tensor

    def __init__(self, width: int, *, shared: bool = False, dtype: torch.dtype = torch.float32):
        super().__init__()
        scatter = (width, width) if shared else (0, width, width)
        for name, shape in {"counts": (0,), "means": (0, width), "scatter": scatter}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Adds features [N, d] with labels from 0 up."""
        check_labelled(features, labels, self.means.shape[1])
        grown = max(0, int(labels.max()) + 1 - len(self.counts))
        self.counts, self.means = (
            F.pad(self.counts, (0, grown)),
            F.pad(self.means, (0, 0, 0, grown)),
        )
        if self.scatter.dim() == 2:
            self._add_to_shared(features.to(self.means), labels)
        else:
            self.scatter = F.pad(self.scatter, (0, 0, 0, 0, 0, grown))
            for label in labels.unique().tolist():
                self._add_to_class(features[labels == label].to(self.means), label)

    def _add_to_shared(self, rows: Tensor, labels: Tensor) -> None:
        counts, means, added = self.counts, self.means, labels.bincount(minlength=len(self.counts))
        sums = torch.zeros_like(means).index_put_((labels,), rows, accumulate=True)
        batch_means, self.counts = sums / added.clamp(min=1)[:, None], counts + added
        shifts, shares = batch_means - means, (added / self.counts.clamp(min=1))[:, None]
        centred = rows - batch_means[labels]
        between = (counts[:, None] * shares * shifts).T @ shifts
        self.scatter = self.scatter + centred.T @ centred + between
        self.means = means + shares * shifts

    def _add_to_class(self, rows: Tensor, label: int) -> None:
        centred, shift = rows - rows.mean(0), rows.mean(0) - self.means[label]
        share = len(rows) / (self.counts[label] + len(rows))
        self.scatter[label] += centred.T @ centred + self.counts[label] * share * shift.outer(shift)
        self.means[label] += share * shift
        self.counts[label] += len(rows)

    def covariance(self, label: int) -> Tensor:
        """The class's unbiased covariance, or that of all classes if they share one."""
        if self.scatter.dim() == 2:
            return self.scatter / (self.counts - 1).clamp(min=0).sum().clamp(min=1)
        return self.scatter[label] / (self.counts[label] - 1).clamp(min=1)


def check_labelled(features: Tensor, labels: Tensor, width: int) -> None:
    """Refuses anything but finite features [N, width] with N labels from 0 up."""
    if features.shape != (len(labels), width) or not len(labels) or labels.min() < 0:
        raise ValueError(
            f"features has shape {tuple(features.shape)}, but must be [N, {width}], for N "
            "labels of at least 0"
        )
    if not features.isfinite().all():
        raise ValueError("the features must be finite")
