"""Linear discriminant analysis that learns from a stream."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.nn.gaussians import ClassGaussians


class StreamingLDA(ClassGaussians):
    """A classifier from each class's mean and one shared covariance (Hayes and Kanan, 2020).

    With the pooled scatter S of n samples and Λ = ((1 − ε)·S/n + ε·I)⁻¹, the score of class c is
    μ_cᵀΛx − ½·μ_cᵀΛμ_c, or −∞ if it has had no sample. Updates in any order and in batches of any
    size give the result of one fit. The statistics are float64.

    Args:
        width: d, the number of features.
        shrinkage: ε, above 0 and at most 1. With None, the data chooses it by the oracle
            approximation of Chen et al. (2010), and I is scaled to the mean variance. A fixed
            small ε fails wherever the samples are not many more than d.
    """

    growing: ClassVar[Mapping[str, int]] = dict.fromkeys(("counts", "means", "weight", "bias"), 0)
    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, shrinkage: float | None = None) -> None:
        super().__init__(width, shared=True, dtype=torch.float64)
        if shrinkage is not None and not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, not {shrinkage}")
        self.shrinkage = shrinkage
        self.register_buffer("weight", self.means.clone())
        self.register_buffer("bias", self.counts.clone())

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Adds features [N, d] with labels from 0 up. Each call solves a system of d equations."""
        super().update(features, labels)
        self.weight = torch.linalg.solve(self._covariance(), self.means.T).T.contiguous()
        self.bias = (-0.5 * (self.weight * self.means).sum(1)).masked_fill(
            self.counts == 0, -torch.inf
        )

    def precision(self) -> Tensor:
        """Λ [d, d]. The scores less ½·xᵀΛx are −½ times the squared Mahalanobis distances."""
        return torch.linalg.inv(self._covariance()).contiguous()

    def _covariance(self) -> Tensor:
        share, variance = (self.shrinkage, 1.0) if self.shrinkage else self._chosen_shrinkage()
        covariance = (1 - share) / self.counts.sum() * self.scatter
        covariance.diagonal().add_(share * variance)
        return covariance

    def _chosen_shrinkage(self) -> tuple[float, float]:
        """The identity's share, and the variance that it is scaled to."""
        trace, squares = float(self.scatter.trace()), float(self.scatter.square().sum())
        width, count = len(self.scatter), float(self.counts.sum())
        if trace == 0:  # No class has any spread yet.
            return 1.0, 1.0
        freedom = count - int(self.counts.count_nonzero())
        unevenness = (freedom + 1 - 2 / width) * (squares - trace**2 / width)
        noise = (1 - 2 / width) * squares + trace**2
        share = noise / unevenness if unevenness > noise else 1.0
        return max(share, 1e-6), trace / (width * count)

    def forward(self, features: Tensor) -> Tensor:
        """The scores [N, classes]: log-densities, up to a term that all classes share."""
        return F.linear(features.to(self.weight), self.weight, self.bias).to(features.dtype)
