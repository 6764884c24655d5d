"""The unified objective: L = CE + α·D_Φ(outputs, targets) + β·D_Ψ(θ, θ_old)."""

from clkernels.objective.contrastive import relation_distillation, supervised_contrastive
from clkernels.objective.implicit import ImplicitDiagonal as ImplicitDiagonal
from clkernels.objective.implicit import ImplicitPenalty as ImplicitPenalty
from clkernels.objective.implicit import Rates as Rates
from clkernels.objective.orthogonality import orthogonality_penalty
from clkernels.objective.penalty import WeightPenalty
from clkernels.objective.potentials import (
    GaussianEntropy,
    NegativeEntropy,
    Potential,
    Quadratic,
    SquaredNorm,
)

__all__ = [
    "GaussianEntropy",
    "NegativeEntropy",
    "Potential",
    "Quadratic",
    "SquaredNorm",
    "WeightPenalty",
    "orthogonality_penalty",
    "relation_distillation",
    "supervised_contrastive",
]
