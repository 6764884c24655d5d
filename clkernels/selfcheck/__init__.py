"""Comparing the fused kernels with the reference, on the machine that is about to use them."""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from clkernels.ops import dispatch
from clkernels.selfcheck.cases import CASES, WITH_PRODUCTS, Case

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


def check_kernels(
    device: torch.device | str,
    ops: Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype] = (torch.float32,),
    *,
    replace: bool = True,
) -> list[KernelCheck]:
    """Runs kernels on small inputs, and compares their results with the reference's on the CPU.

    It waits for the device, and leaves torch's random state as it was.

    Args:
        ops: names from `explain_backends`. By default, all.
        replace: check the backends of each op in their order until one passes. One that fails or
            cannot start is not chosen again in this process, and a `FallbackWarning` says so.
            Without it, every backend is checked and nothing changes.
    """
    device, dtypes = torch.empty(0, device=device).device, list(dtypes)
    names = list(dispatch.registered() if ops is None else ops)
    if unknown := [str(n) for n in names if n not in CASES] + [
        str(dtype) for dtype in dtypes if dtype not in TOLERANCES
    ]:
        raise ValueError(f"there is no kernel for {', '.join(unknown)}")
    comparer, checks = _Comparer(device), []
    for op in names:
        kernels = dispatch.registered()[op]
        for backend, obstacle in kernels.obstacles(device, torch.float32).items():
            if obstacle is None:
                found = [comparer.check(op, backend, dtype) for dtype in dtypes]
            elif kernels.is_retired(backend, device):
                found = [KernelCheck(op, backend, d, "failed", None, obstacle) for d in dtypes]
            else:
                found = [KernelCheck(op, backend, d, "skipped", None, obstacle) for d in dtypes]
            checks += found
            if replace and obstacle is None:
                if (failed := next((c for c in found if c.verdict == "failed"), None)) is None:
                    break
                kernels.retire(backend, device, failed.reason)
    if replace:
        failures = {(c.op, c.backend): c.reason for c in checks if c.verdict == "failed"}
        for (op, _), reason in failures.items():
            successor = dispatch.registered()[op].explain(device, torch.float32).backend
            message = f"{reason}, so the {successor} backend takes its place"
            warnings.warn(message, dispatch.FallbackWarning, stacklevel=2)
    return checks


class _Comparer:
    """Runs each case once for each backend and dtype, since several ops may share a case."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.results: dict[tuple[Case, str, torch.dtype], list[Tensor]] = {}

    def check(self, op: str, backend: str, dtype: torch.dtype) -> KernelCheck:
        case, kernel = CASES[op], f"the {backend} kernel of {op}"
        expected = self._outputs(case, "reference", dtype)
        try:
            pairs = zip(self._outputs(case, backend, dtype), expected, strict=True)
            errors = [(_error(found, wanted), wanted.dtype) for found, wanted in pairs]
        except Exception as failure:  # a compiler or a driver may raise anything
            cause = f"{type(failure).__name__}: {' '.join(str(failure).split())[-200:]}"
            return KernelCheck(op, backend, dtype, "failed", None, f"{kernel} cannot run ({cause})")
        rounded = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        least = _TF32_TOLERANCE if rounded and case in WITH_PRODUCTS else 0.0
        error = max(found for found, _ in errors)
        if all(found <= max(least, TOLERANCES.get(kind, 0.0)) for found, kind in errors):
            return KernelCheck(op, backend, dtype, "passed", error, "")
        reason = f"{kernel} differs from the reference by {error:.1e} in {dtype}"
        return KernelCheck(op, backend, dtype, "failed", error, reason)

    def _outputs(self, case: Case, backend: str, dtype: torch.dtype) -> list[Tensor]:
        if (key := (case, backend, dtype)) not in self.results:
            device = torch.device("cpu") if backend == "reference" else self.device
            generator = torch.Generator().manual_seed(0)
            with (
                dispatch.use_backend(backend),
                dispatch.unrecorded(),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(device.type, enabled=False),
            ):
                outputs = case(
                    lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(
                        device, dtype
                    )
                )
            self.results[key] = [output.detach().cpu() for output in outputs]
        return self.results[key]


def _error(found: Tensor, expected: Tensor) -> float:
    """The relative norm of the difference, or for integers the share that differ."""
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    error = float((found.double() - expected.double()).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error
