"""Implicit steps on a quadratic penalty, which are stable at any strength.

The stiffness of weight·(θ − θ*)ᵀF(θ − θ*) at the learning rate η is K = 2·η·weight·F. A plain step
passes θ* where K exceeds 1, and diverges where it exceeds 2. The implicit step takes the penalty's
gradient at the weights that it arrives at, which multiplies the whole gradient by (1 + K)⁻¹. It
minimises the same loss.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from clkernels.curvature.running.block import Block
from clkernels.objective.penalty import WeightPenalty, _grad_of
from clkernels.ops.kfac import KroneckerFactor, kfac_ascent_
from clkernels.ops.penalty import quadratic_penalty_

Rates = Mapping[Tensor, float]
"""Each parameter's highest learning rate. A parameter that it lacks takes plain steps."""


class ImplicitDiagonal:
    """Makes the step implicit in each tensor where a plain one would overshoot."""

    def __init__(
        self, params: Sequence[Tensor], fishers: Sequence[Tensor], weight: float, rates: Rates
    ) -> None:
        self.factors: dict[Tensor, Tensor] = {}
        for param, fisher in zip(params, fishers, strict=True):
            slope = 2 * rates.get(param, 0) * weight
            if slope and param.numel() and slope * float(fisher.max()) > 1:
                self.factors[param] = (1 + slope * fisher).reciprocal_()

    def damp_gradients_(self) -> None:
        """Call it once `.grad` holds the gradients of both the loss and the penalty."""
        if self.factors:
            torch._foreach_mul_(list(map(_grad_of, self.factors)), list(self.factors.values()))


class ImplicitPenalty:
    """A `WeightPenalty` at one weight. Make a new one after each `update` of that penalty."""

    def __init__(self, penalty: WeightPenalty, weight: float, rates: Rates) -> None:
        self.penalty, self.weight, self.rates = penalty, weight, rates
        params, _, fishers = penalty._diagonal_operands()
        self.diagonal = ImplicitDiagonal(params, fishers, weight, rates)
        blocks = penalty._blocks()
        stiffness = [2 * self._rate(block) * weight * block.factor.scales for block in blocks]
        self.factors: list[KroneckerFactor] = []
        """For each layer, the factors of K. It is empty if no layer's plain step overshoots."""
        if any(values.max() > 1 for values in stiffness):
            self.factors = list(map(_with_scales, blocks, stiffness))

    def _rate(self, block: Block) -> float:
        return self.rates.get(self.penalty._params[block.layer.weight], 0)

    @torch.no_grad()
    def add_to_grads_(self, scale: float | Tensor = 1.0) -> Tensor:
        """After the backward pass of `scale` times the loss. It returns as many penalties."""
        penalty, weight = self.penalty, scale * self.weight
        if not self.factors:
            total = penalty.add_to_grads_(weight)
        else:
            operands = penalty._diagonal_operands()
            grads = list(map(_grad_of, operands[0]))
            total = penalty._total(quadratic_penalty_, (grads, *operands), weight)
            for (moved, pull, block), factor in zip(penalty._factored(), self.factors, strict=True):
                total = total + weight * torch.dot(moved.flatten(), pull.flatten())
                if rate := self._rate(block):
                    self._pull_back(block, factor, moved * (scale / rate))
        self.diagonal.damp_gradients_()
        return total

    def _pull_back(self, block: Block, stiffness: KroneckerFactor, moved: Tensor) -> None:
        """g ← m + (1 + K)⁻¹(g − m), for m = Δθ/η. Adding the penalty's K·m would round g away."""
        weight, bias = (self.penalty._params[name] if name else None for name in block.layer)
        assert weight is not None
        grads = [block.as_out_by_in(_grad_or_zeros(weight))]
        grads += [] if bias is None else [_grad_or_zeros(bias)]
        whole = torch.cat([grad.reshape(len(grad), -1) for grad in grads], 1)
        kfac_ascent_([moved], [whole - moved], [stiffness], lr=1.0, damping=1.0, temperature=0.0)
        for grad, part in zip(grads, moved.split(grads[0][0].numel(), 1), strict=True):
            grad.copy_(part.reshape(grad.shape))


def _grad_or_zeros(param: Tensor) -> Tensor:
    return _grad_of(param) if param.requires_grad else torch.zeros_like(param)


def _with_scales(block: Block, scales: Tensor) -> KroneckerFactor:
    """Eigenvectors in bf16 are not orthonormal, and their error would grow with each step."""
    a_vectors, g_vectors = (torch.linalg.qr(basis).Q.contiguous() for basis in block.bases())
    return KroneckerFactor(a_vectors, g_vectors, scales)
