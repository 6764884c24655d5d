"""Comparing the fused kernels with the reference, on the machine that is about to use them."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from clkernels.ops import dispatch
from clkernels.selfcheck.calls import check_calls
from clkernels.selfcheck.cases import CASES, WITH_PRODUCTS, Case
from clkernels.selfcheck.comparing import (
    TOLERANCES,
    KernelCheck,
    cannot_run,
    error_of,
    tolerance_of,
)

__all__ = ["KernelCheck", "check_calls", "check_kernels"]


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
            errors = [(error_of(found, wanted), wanted.dtype) for found, wanted in pairs]
        except Exception as failure:  # a compiler or a driver may raise anything
            return KernelCheck(op, backend, dtype, "failed", None, cannot_run(kernel, failure))
        rounded = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        rounded &= case in WITH_PRODUCTS
        error = max(found for found, _ in errors)
        if all(found <= tolerance_of(kind, rounded) for found, kind in errors):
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
                dispatch.triton_through(None),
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
