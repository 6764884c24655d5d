"""Modules to drop into a network."""

from clkernels.nn.etf import ProgressiveETF
from clkernels.nn.growth import grow_linear

__all__ = ["ProgressiveETF", "grow_linear"]
