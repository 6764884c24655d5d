"""Linear discriminant analysis on random Fourier features, which learns from a stream.

The features φ(x) = √(2/D)·cos(Ωᵀx + b) have a normal Ω [d, D] of variance 2γ, and b uniform on
[0, 2π). Their product φ(x)·φ(y) is then about exp(−γ‖x − y‖²).
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.nn.buffers import Growing
from clkernels.nn.gaussians import check_labelled
from clkernels.nn.ridge import RidgeRegression
from clkernels.ops.linear import linear

_ROWS_AT_ONCE = 4096
# Chosen on validation data, as the usual ridge is.
_USUAL_EXPONENT = 0.5


class KernelLDA(Growing):
    """KLDA (Momeni et al., 2025): a classifier from each class's mean of φ and one shared scatter.

    With the pooled scatter S of n samples and Λ = n·(S + λI)⁻¹, the score of class c is
    μ_cᵀΛφ − ½·μ_cᵀΛμ_c, or −∞ if it has had no sample. For one γ, updates in any order and in
    batches of any size give the result of one fit. It keeps at most D² numbers in float64.

    Args:
        width: d, the number of features.
        random_features: D.
        gamma: γ. With None, the first update sets it to 0.5 over its rows' mean squared distance.
        ridge: λ, above 0.
        generator: draws Ω and b, on the CPU.
    """

    growing: ClassVar[Mapping[str, int]] = dict.fromkeys(("counts", "sums", "weight", "bias"), 0)
    directions: Tensor
    phases: Tensor
    gamma: Tensor
    counts: Tensor
    sums: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        width: int,
        random_features: int = 5000,
        *,
        gamma: float | None = None,
        ridge: float = 0.03,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if not (ridge > 0 and random_features > 0 and (gamma is None or gamma > 0)):
            raise ValueError(
                f"random_features, gamma and ridge must be above 0, not {random_features}, {gamma} "
                f"and {ridge}"
            )
        self.ridge, self._chooses_gamma = ridge, gamma is None
        buffers = {
            "directions": torch.randn(random_features, width, generator=generator),
            "phases": 2 * math.pi * torch.rand(random_features, generator=generator),
            "gamma": torch.tensor(gamma or 1.0),
            "counts": torch.zeros(0, dtype=torch.float64),
            "sums": torch.zeros(0, random_features, dtype=torch.float64),
            "weight": torch.zeros(0, random_features),
            "bias": torch.zeros(0),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values)
        self._regression = RidgeRegression(random_features)

    def expanded(self, features: Tensor) -> Tensor:
        """φ, of shape [N, D]."""
        scaled = features.to(self.directions) * (2 * self.gamma).sqrt()
        return linear(scaled, self.directions, self.phases).cos() * (2 / len(self.phases)) ** 0.5

    def forget(self) -> None:
        """Drops all samples, and keeps the random draws."""
        for name in self.growing:
            setattr(self, name, getattr(self, name)[:0])
        self._regression = RidgeRegression(len(self.phases))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Adds features [N, d] with labels from 0 up. Each call solves up to D equations."""
        check_labelled(features, labels, self.directions.shape[1])
        if self._chooses_gamma and not len(self.counts):
            self.gamma = (_USUAL_EXPONENT / _squared_distance(features.double())).to(self.gamma)
        grown = max(0, int(labels.max()) + 1 - len(self.counts))
        self.counts = F.pad(self.counts, (0, grown)) + labels.bincount(
            minlength=len(self.counts) + grown
        )
        self.sums = F.pad(self.sums, (0, 0, 0, grown))
        self._regression.to(self.sums.device)
        for some, own in zip(*(x.split(_ROWS_AT_ONCE) for x in (features, labels)), strict=True):
            rows = self.expanded(some).double()
            self.sums.index_put_((own,), rows, accumulate=True)
            self._regression.add(rows, F.one_hot(own, len(self.counts)))
        self._solve()

    def _solve(self) -> None:
        """S is φᵀφ less a term of low rank, so Woodbury's identity gives Λμ from a regression."""
        fit, counts = self._regression.solution(self.ridge).T, self.counts.clamp(min=1)
        weight = counts.sum() * torch.linalg.solve(counts.diag() - linear(fit, self.sums), fit)
        bias = -0.5 * (weight * self.sums).sum(1) / counts
        # What all classes share would only cost precision.
        self.weight = (weight - weight.mean(0)).to(self.directions).contiguous()
        self.bias = (bias - bias.mean()).masked_fill(self.counts == 0, -torch.inf).to(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        """The scores [N, classes]: log-densities, up to a term that all classes share."""
        return linear(self.expanded(features), self.weight, self.bias).to(features.dtype)

    def get_extra_state(self) -> dict[str, Any]:
        return self._regression.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # The moments are added to in place, which must not reach the state that they came from.
        self._regression.load_state_dict(copy.deepcopy(state))


def _squared_distance(rows: Tensor) -> Tensor:
    """The mean over pairs. Rows that are all alike tell only their length, or else nothing."""
    guesses = 2 * rows.var(0, correction=0).sum(), rows[0].square().sum()
    return next((guess for guess in guesses if guess > 0), rows.new_ones(()))
