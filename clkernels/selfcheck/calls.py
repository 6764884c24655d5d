"""Checking Triton's kernels on a program's own calls.

Triton compiles another binary for other widths, strides and alignments, so made-up calls cannot
vouch for the binaries that a model gets. Here the first call of each kind also runs on copies, on
the kernel and on the reference.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels import torch_private
from clkernels.ops import dispatch
from clkernels.selfcheck.cases import CASES, WITH_PRODUCTS
from clkernels.selfcheck.comparing import KernelCheck, cannot_run, error_of, tolerance_of

# The ops whose binaries depend on shapes, and the places of the arguments that their backends
# write to. The others take tables of addresses, so `check_kernels` has run their very binaries.
WRITTEN: dict[str, tuple[int, ...]] = {
    "assemble_batch": (2, 3),
    "segment_batch_norm": (0, 4),
    "segment_batch_norm_backward": (0, 1),
    "accumulate_gradient_squares_": (0,),
    "prompt_mix_backward": (4,),
    **dict.fromkeys(["etf_loss", "etf_classify", "etf_logits", "etf_logits_backward"], ()),
    **dict.fromkeys(["ova_scores", "ova_loss", "ova_predict", "project_keys", "prompt_mix"], ()),
}
# Real data can cancel, or lie on a ReLU's kink, where two right results differ by much. So a kernel
# may be off by a few times what the reference moves when its inputs move by such a share.
_NUDGE, _TF32_NUDGE, _MARGIN = 1e-4, 4e-3, 4
# Rounding may also settle a few near ties between classes the other way.
_WITH_TIES, _TIES = ("etf_classify", "ova_predict"), 2

_checked: set[Hashable] = set()


@contextlib.contextmanager
def check_calls() -> Iterator[list[KernelCheck]]:
    """Within the block, compares each Triton kernel with the reference on each new kind of call.

    A kind is a set of shapes, strides, dtypes and switches. Its first call in the process waits for
    the device, unless a CUDA graph is being captured, which leaves it unchecked. A kernel that
    fails is replaced before it writes anything, with a `FallbackWarning`; under `use_backend` it
    raises. Yields a list that gets an entry for each check.
    """
    checks: list[KernelCheck] = []

    def checked(kernels: dispatch.Kernels, *arguments: Any) -> Any:
        kernel = kernels.kernel("triton")
        if kernels.op not in WRITTEN:
            return kernel(*arguments)
        kind = kernels.op, torch.backends.cuda.matmul.fp32_precision, _kind_of(arguments)
        if kind in _checked:
            return kernel(*arguments)
        first = _tensors(arguments)[0]
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            return kernel(*arguments)
        with _free_to_wait(first.device), torch.no_grad():
            checks.append(check := _compare(kernels, arguments))
        if check.verdict != "failed":
            _checked.add(kind)
            return kernel(*arguments)
        if dispatch.is_forced():
            raise dispatch.BackendError(check.reason)
        kernels.retire("triton", first.device, check.reason)
        message = f"{check.reason}, so the reference backend takes its place"
        warnings.warn(message, dispatch.FallbackWarning, stacklevel=2)
        return kernels.choose(first.device, ())(*arguments)

    with dispatch.triton_through(checked):
        yield checks


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16
    if isinstance(value, tuple | list):
        return tuple(map(_kind_of, value))
    return float if isinstance(value, float) else value


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.leaves(values) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """The caller may be looking for waits in its step. These do not come again."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


def _compare(kernels: dispatch.Kernels, arguments: Sequence[Any]) -> KernelCheck:
    op, tensors = kernels.op, _tensors(arguments)
    main = next(tensor for tensor in tensors if tensor.is_floating_point())
    name = f"the triton kernel of {op}, for {main.dtype} of shape {tuple(main.shape)},"
    has_tf32 = main.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_tf32 &= CASES[op] in WITH_PRODUCTS or op in _WITH_TIES

    def results(backend: str, given: Sequence[Any] = arguments) -> list[Tensor]:
        copies = [
            torch_private.map_tensors(Tensor.clone, value) if place in WRITTEN[op] else value
            for place, value in enumerate(given)
        ]
        returned = kernels.kernel(backend)(*copies)
        return _tensors([returned, [copies[place] for place in WRITTEN[op]]])

    def outcome(verdict: str, error: float | None, reason: str = "") -> KernelCheck:
        return KernelCheck(op, "triton", main.dtype, verdict, error, reason)

    try:
        expected = results("reference")
        try:
            errors = list(map(_error, results("triton"), expected))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler or a driver may raise anything
            return outcome("failed", None, cannot_run(name, failure))
        limits = [tolerance_of(result.dtype, has_tf32) for result in expected]
        if op in _WITH_TIES:
            limits = [_TIES / len(expected[0])]
        if any(error > limit for error, limit in zip(errors, limits, strict=True)):
            nudge = _nudger(_TF32_NUDGE if has_tf32 else _NUDGE)
            moved = results("reference", torch_private.map_tensors(nudge, arguments))
            spreads = map(_error, moved, expected)
            limits = [least + _MARGIN * more for least, more in zip(limits, spreads, strict=True)]
    except torch.OutOfMemoryError:
        return outcome("skipped", None, f"there is no memory to check {name.rstrip(',')}")
    if wrong := [error for error, limit in zip(errors, limits, strict=True) if error > limit]:
        return outcome(
            "failed", max(errors), f"{name} differs from the reference by {wrong[0]:.1e}"
        )
    return outcome("passed", max(errors, default=0.0))


def _error(found: Tensor, expected: Tensor) -> float:
    """Where the reference overflows, as in fp16 it may, any result will do."""
    if not expected.is_floating_point():
        return error_of(found, expected)
    overflows = ~expected.isfinite()
    return error_of(found.masked_fill(overflows, 0), expected.masked_fill(overflows, 0))


def _nudger(share: float) -> Callable[[Tensor], Tensor]:
    def nudged(values: Tensor) -> Tensor:
        if not values.is_floating_point() or values.numel() < 2:
            return values
        # The same for every call, and drawn from none of the caller's generators.
        generator = torch.Generator(values.device).manual_seed(values.numel())
        noise = torch.empty_like(values).normal_(generator=generator)
        return values.addcmul(values, noise, value=max(share, torch.finfo(values.dtype).eps))

    return nudged
