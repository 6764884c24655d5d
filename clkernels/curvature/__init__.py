"""Estimates of a model's curvature."""

from clkernels.curvature.diagonal import diagonal_fisher
from clkernels.curvature.kfac import kfac_factors

__all__ = ["diagonal_fisher", "kfac_factors"]
