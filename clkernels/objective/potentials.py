"""Convex potentials and their Bregman divergences. A point is a row: the last dimension."""

import abc
import math

import torch
import torch.nn.functional as F
from torch import Tensor


class Potential(abc.ABC):
    """Write `value`, and the divergence follows. The named potentials have it in closed form."""

    @abc.abstractmethod
    def value(self, points: Tensor) -> Tensor:
        """Φ of each point: [..., n] to [...]."""

    def from_logits(self, logits: Tensor) -> Tensor:
        """The points that a model's outputs stand for, such as their softmax."""
        return logits

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        """D(p, q) = Φ(p) − Φ(q) − ⟨∇Φ(q), p − q⟩ for each pair, differentiable in both."""
        p, q = torch.broadcast_tensors(p, q)
        at_q, pull_back = torch.func.vjp(self.value, q)[:2]
        if at_q.shape != q.shape[:-1]:
            raise ValueError(
                f"{type(self).__name__}.value must give one number for each point: "
                f"{tuple(q.shape[:-1])} from {tuple(q.shape)}, not {tuple(at_q.shape)}"
            )
        (slope,) = pull_back(torch.ones_like(at_q))
        return self.value(p) - at_q - (slope * (p - q)).sum(-1)

    def loss(self, targets: Tensor, logits: Tensor, *, reverse: bool = False) -> Tensor:
        """The batch's mean of D(target, output), or with `reverse`, of D(output, target).

        Args:
            targets: logits like the model's, or integer labels [B], which stand for one-hot points.
            logits: [B, C].
        """
        outputs = self.from_logits(logits)
        if _are_labels(targets, logits):
            targets = torch.zeros_like(outputs).scatter_(-1, targets.long()[..., None], 1)
        else:
            targets = self.from_logits(targets)
        pair = (outputs, targets) if reverse else (targets, outputs)
        return self.divergence(*pair).mean()


def _are_labels(targets: Tensor, logits: Tensor) -> bool:
    labels = not targets.is_floating_point()
    if targets.shape != (logits.shape[:-1] if labels else logits.shape):
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but must be integer labels "
            f"{tuple(logits.shape[:-1])} or logits {tuple(logits.shape)}"
        )
    return labels


class SquaredNorm(Potential):
    """Φ = ‖·‖²/n. Its divergence is the mean squared error, as in DER."""

    def value(self, points: Tensor) -> Tensor:
        return points.square().mean(-1)

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        return (p - q).square().mean(-1)

    def loss(self, targets: Tensor, logits: Tensor, *, reverse: bool = False) -> Tensor:
        if _are_labels(targets, logits):
            return super().loss(targets, logits)
        return F.mse_loss(logits, targets)


class NegativeEntropy(Potential):
    """Φ = Σ p log p, on the softmax of logits over a temperature. Its divergence is KL(p ‖ q).

    From labels that is the cross-entropy (ER), and from a teacher's logits, distillation (LwF).
    Reversed and from logits of zero, it is log C less the output's entropy (CPR).
    """

    def __init__(self, temperature: float = 1.0) -> None:
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature}")
        self.temperature = temperature

    def value(self, points: Tensor) -> Tensor:
        return torch.xlogy(points, points).sum(-1)

    def from_logits(self, logits: Tensor) -> Tensor:
        return self._cooled(logits).softmax(-1)

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        return (torch.xlogy(p, p) - torch.xlogy(p, q) - p + q).sum(-1)

    def loss(self, targets: Tensor, logits: Tensor, *, reverse: bool = False) -> Tensor:
        if _are_labels(targets, logits):
            if reverse:
                raise ValueError("KL(output ‖ a one-hot label) is not finite: do not reverse it")
            if logits.dim() != 2:
                logits, targets = logits.flatten(0, -2), targets.flatten()
            return F.cross_entropy(self._cooled(logits), targets.long())
        pair = (logits, targets) if reverse else (targets, logits)
        log_p, log_q = (self._cooled(side).log_softmax(-1) for side in pair)
        # A class that p masks with −∞ adds nothing.
        return (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1).mean()

    def _cooled(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature


class Quadratic(Potential):
    """Ψ = ½ θᵀFθ, for a matrix F [n, n] or its diagonal [n]. Its divergence is EWC's penalty.

    For a model's weights, `WeightPenalty` is the same on fused kernels.
    """

    def __init__(self, fisher: Tensor) -> None:
        if fisher.shape not in (fisher.shape[:1] or (1,), 2 * fisher.shape[:1] or (1,)):
            raise ValueError(f"fisher must be [n] or [n, n], not of shape {tuple(fisher.shape)}")
        self.fisher = fisher

    def value(self, points: Tensor) -> Tensor:
        pulled = points * self.fisher if self.fisher.dim() == 1 else points @ self.fisher
        return 0.5 * (pulled * points).sum(-1)

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        return self.value(p - q)


class GaussianEntropy(Potential):
    """Ψ = ∫ q log q of a mean-field Gaussian. Its divergence is the KL between two (VCL).

    A point is the Gaussian's moments, from `moments`: the n means, then the n second moments.
    """

    @staticmethod
    def moments(mean: Tensor, log_variance: Tensor) -> Tensor:
        return torch.cat([mean, mean.square() + log_variance.exp()], -1)

    def value(self, points: Tensor) -> Tensor:
        return -0.5 * (self._parameters(points)[1] + math.log(2 * math.pi * math.e)).sum(-1)

    def divergence(self, p: Tensor, q: Tensor) -> Tensor:
        return self.between(*self._parameters(p), *self._parameters(q))

    @staticmethod
    def between(mean: Tensor, log_variance: Tensor, old_mean: Tensor, old_log: Tensor) -> Tensor:
        """KL(new ‖ old) from means and log-variances. Moments would round a small variance away."""
        ratio = log_variance - old_log
        growth = (ratio / 2).tanh() * (ratio.exp() + 1)  # expm1, whose own CPU kernel is slow
        return 0.5 * (growth - ratio + (mean - old_mean).square() / old_log.exp()).sum(-1)

    @staticmethod
    def _parameters(points: Tensor) -> tuple[Tensor, Tensor]:
        mean, second = points.chunk(2, -1)
        return mean, (second - mean.square()).log()
