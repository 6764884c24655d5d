"""Optimizers built on the ascent kernels."""

from clkernels.optim.natural import NaturalGradient
from clkernels.optim.refresh import Refresh

__all__ = ["NaturalGradient", "Refresh"]
