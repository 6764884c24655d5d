"""When a kernel's result counts as the reference's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Relative norms, by a result's own dtype. In 16 bits the two may round a few elements to
# neighbouring values, and a wrong way of rounding is several times as far off. Integers are exact.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-3, torch.float16: 2e-4}
_TF32_TOLERANCE = 1e-2


class KernelCheck(NamedTuple):
    """How one backend's kernel for an op compared with the reference, in one dtype."""

    op: str
    backend: str
    dtype: torch.dtype
    verdict: str
    """One of "passed", "failed", and "skipped" for a backend that cannot run here."""
    error: float | None
    """The largest relative error of its results, or None if it gave none."""
    reason: str
    """Why it failed or was skipped."""


def tolerance_of(dtype: torch.dtype, has_tf32: bool) -> float:
    return max(TOLERANCES.get(dtype, 0.0), _TF32_TOLERANCE if has_tf32 else 0.0)


def error_of(found: Tensor, expected: Tensor) -> float:
    """The relative norm of the difference, or for integers the share that differ."""
    if torch.equal(found, expected):
        return 0.0
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    error = float((found.double() - expected.double()).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error


def cannot_run(kernel: str, failure: Exception) -> str:
    return (
        f"{kernel} cannot run ({type(failure).__name__}: {' '.join(str(failure).split())[-200:]})"
    )
