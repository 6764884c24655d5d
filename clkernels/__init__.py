"""Fused kernels for continual learning, as torch custom ops."""

from clkernels import curvature, optim
from clkernels.ops.ascent import fisher_ascent_
from clkernels.ops.dispatch import (
    BackendError,
    FallbackWarning,
    explain_backends,
    record_backends,
    use_backend,
)
from clkernels.ops.squares import accumulate_squares_

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "FallbackWarning",
    "accumulate_squares_",
    "curvature",
    "explain_backends",
    "fisher_ascent_",
    "optim",
    "record_backends",
    "use_backend",
]
