"""Estimates of a model's curvature."""

from clkernels.curvature.diagonal import diagonal_fisher

__all__ = ["diagonal_fisher"]
