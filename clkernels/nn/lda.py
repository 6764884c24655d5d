"""Linear discriminant analysis that learns from a stream."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class StreamingLDA(nn.Module):
    """A classifier from each class's mean and one shared covariance (Hayes and Kanan, 2020).

    With the pooled scatter S of n samples and Λ = ((1 − ε)·S/n + ε·I)⁻¹, the score of class c is
    μ_cᵀΛx − ½·μ_cᵀΛμ_c, or −∞ if it has had no sample. Updates in any order and in batches of any
    size give the result of one fit. The statistics are float64.

    Args:
        width: d, the number of features.
        shrinkage: ε, above 0 and at most 1.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, shrinkage: float = 1e-4) -> None:
        super().__init__()
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, not {shrinkage}")
        self.shrinkage = shrinkage
        shapes = {"counts": (0,), "means": (0, width), "scatter": (width, width)}
        for name, shape in (shapes | {"weight": (0, width), "bias": (0,)}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Adds features [N, d] with labels from 0 up. Each call solves a system of d equations."""
        if (
            features.shape != (len(labels), len(self.scatter))
            or not len(labels)
            or labels.min() < 0
        ):
            raise ValueError(
                f"features has shape {tuple(features.shape)}, but must be "
                f"[N, {len(self.scatter)}], for N labels of at least 0"
            )
        if not features.isfinite().all():
            raise ValueError("the features must be finite")
        rows, added = features.to(self.means), labels.bincount(minlength=len(self.counts))
        grown = len(added) - len(self.counts)
        counts, means = F.pad(self.counts, (0, grown)), F.pad(self.means, (0, 0, 0, grown))
        sums = torch.zeros_like(means).index_put_((labels,), rows, accumulate=True)
        batch_means, self.counts = sums / added.clamp(min=1)[:, None], counts + added
        shifts, shares = batch_means - means, (added / self.counts.clamp(min=1))[:, None]
        centred = rows - batch_means[labels]
        between = (counts[:, None] * shares * shifts).T @ shifts
        self.scatter = self.scatter + centred.T @ centred + between
        self.means = means + shares * shifts
        covariance = (1 - self.shrinkage) / self.counts.sum() * self.scatter
        covariance.diagonal().add_(self.shrinkage)
        self.weight = torch.linalg.solve(covariance, self.means.T).T.contiguous()
        self.bias = (-0.5 * (self.weight * self.means).sum(1)).masked_fill(
            self.counts == 0, -torch.inf
        )

    def forward(self, features: Tensor) -> Tensor:
        """The scores [N, classes]: log-densities, up to a term that all classes share."""
        return F.linear(features.to(self.weight), self.weight, self.bias).to(features.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("counts", "means", "weight", "bias"):  # The stored one may know more classes.
            if (stored := state_dict.get(prefix + name)) is not None:
                buffer = getattr(self, name)
                setattr(self, name, buffer.new_empty(len(stored), *buffer.shape[1:]))
        super()._load_from_state_dict(state_dict, prefix, *rest)
