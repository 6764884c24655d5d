"""The fused backends on the stand-in GPU.

A backend's Python runs on copies of the arguments, so that its waits and launches are seen. Its
kernels are only counted, and the reference gives the result. In Triton's interpreter they run.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from clkernels.backends.native import fast_checks, modules
from clkernels.ops import dispatch
from clkernels.selfcheck import calls
from tests.stand_in.tensors import launched, now, on_gpu

# The kernels that each function of csrc/cuda starts, for up to 320 tensors or 256 samples.
CUDA_LAUNCHES = {
    "fisher_ascent": 2,
    "assemble_batch": 2,
    "reservoir_update": 3,
    "reservoir_draw": 3,
    "accumulate_squares": 1,
    "quadratic_penalty": 1,
    "dots": 1,
    "multi_add": 1,
}


@contextlib.contextmanager
def _as_on_the_cpu():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _uncounted(_device):
    return now(counts=())


def _unknown(*_):
    return None


class _Launcher:
    """Takes the place of `kernel[grid]`."""

    def __init__(self, kernel, grid, interpreted):
        self.kernel, self.grid, self.interpreted = kernel, grid, interpreted

    def __call__(self, *arguments, **constants):
        if not all(on_gpu(value) for value in arguments if torch.is_tensor(value)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        launched()
        if self.interpreted:
            with _as_on_the_cpu():
                self.kernel.run(*arguments, grid=self.grid, warmup=False, **constants)


@contextlib.contextmanager
def installed(backends, interpreted):
    load, missing = modules.load, dispatch._missing
    cuda = SimpleNamespace(
        **{name: lambda *_, n=n: launched(n) for name, n in CUDA_LAUNCHES.items()}
    )

    def kernel_of(kernels, backend):
        kernel, reference = kernels.by_backend[backend], kernels.by_backend["reference"]
        runs = backend in ("reference", "cpu") or (interpreted and backend == "triton")
        if runs or hasattr(kernel, "planted"):
            return kernel

        def counted(*arguments):
            with now(counts=()):
                copies = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), arguments)
            kernel(*copies)
            with now(counts=()):
                return reference(*arguments)

        return counted

    def absent(backend, device):
        if backend not in ("cuda", "triton"):
            return missing(backend, device)
        return None if backend in backends else f"{backend} is not installed"

    with contextlib.ExitStack() as stack:
        patches = [
            mock.patch.object(dispatch.Kernels, "kernel", kernel_of),
            mock.patch.object(calls, "_free_to_wait", _uncounted),
            mock.patch.object(dispatch, "_missing", absent),
            mock.patch.object(dispatch, "_warned", set()),
            mock.patch.object(modules, "load", lambda name: cuda if name == "cuda" else load(name)),
            mock.patch(
                "triton.runtime.jit.KernelInterface.__getitem__",
                lambda kernel, grid: _Launcher(kernel, grid, interpreted),
            ),
        ]
        # These would vouch for a tensor as being on the CPU.
        for name in ("plain", "alike", "shapes", "apart", "lists"):
            patches.append(mock.patch.object(fast_checks, name, _unknown))
        patches.append(mock.patch.object(calls, "_checked", set()))
        for kernels in dispatch.registered().values():
            patches += [
                mock.patch.dict(state, clear=True)
                for state in (kernels._defaults, kernels._retired)
            ]
        for patch in patches:
            stack.enter_context(patch)
        yield
