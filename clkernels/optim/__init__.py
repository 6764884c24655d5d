"""Optimizers built on the ascent kernels."""

from clkernels.optim.refresh import Refresh

__all__ = ["Refresh"]
