"""Optimizers built on the ascent kernels."""

from clkernels.optim.natural import NaturalGradient
from clkernels.optim.refresh import Refresh
from clkernels.optim.schedules import ConstantRate, ContinuousDecay, IntraTaskDecay

__all__ = ["ConstantRate", "ContinuousDecay", "IntraTaskDecay", "NaturalGradient", "Refresh"]
