"""`F.linear` at the processor's peak, and the matrix product that the other ops are built on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels import torch_private
from clkernels.backends.native import product as native
from clkernels.backends.reference import product as reference
from clkernels.ops import checks, replacing
from clkernels.ops.dispatch import Kernels
from clkernels.ops.library import define, define_gradient, savable, without_grad

_KERNELS = Kernels(
    "linear", {"reference": reference.product, "cpu": native.multiply}, dtypes=checks.FLOATS
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input·weightᵀ + bias, which equals `F.linear` to rounding, and is it wherever that is faster.

    The kernel serves fp32 and float64 on AMD processors with AVX-512, where torch's MKL runs at
    under half of the peak. torch serves autocast, and products of fewer than two million
    multiplications, 4 rows, 6 outputs or 16 inputs. The kernel's result for a row is the same for
    every thread count and in every batch.

    Args:
        input: [..., in].
        weight: [out, in], of any strides, so `linear(a, b.T)` is the product of a and b.
        bias: [out].
    """
    if torch.compiler.is_compiling():
        return (_OP if replacing.is_compiled_on_cpu(input) else F.linear)(input, weight, bias)
    if _KERNELS.is_forced_for(input):
        return _OP(input, weight, bias)
    if is_faster(input, weight, bias):
        return by_kernel(input, weight, bias)
    # torch lets these pass.
    if weight.dim() != 2 or weight.is_meta or not (bias is None or bias.shape == weight.shape[:1]):
        _check(input, weight, bias)
    try:
        return F.linear(input, weight, bias)
    except RuntimeError:
        _check(input, weight, bias)  # It names the argument.
        raise


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel can make this call of `F.linear`, and is the faster."""
    if weight.dim() != 2 or (count := input.numel()) * weight.shape[0] < native.LEAST_WORK:
        return False
    (columns, depth), dtype = weight.shape, weight.dtype
    return (
        (dtype is torch.float32 or dtype is torch.float64)
        and replacing.are_plain(input, weight, bias, dtype=dtype)
        and input.shape[-1:] == (depth,)
        and (bias is None or bias.shape == (columns,))
        and _KERNELS.serves_cpu()
        and native.is_faster(count // depth, depth, columns)
    )


def by_kernel(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product of arguments for which `is_faster` holds, which need no further check."""
    return replacing.call(_OP, _Gradient, _unchecked, input, weight, bias)


def _unchecked(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _by_rows(_KERNELS.on_cpu(), input, weight, bias)


def _by_rows(
    kernel: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if input.dim() == 2:
        return kernel(input, weight.T, None, bias)
    (columns, depth), leading = weight.shape, input.shape[:-1]
    out, rows = input.new_empty(*leading, columns), leading.numel()
    kernel(input.reshape(rows, depth), weight.T, out.view(rows, columns), bias)
    return out


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """scale·left·right + addend for matrices of one dtype, with no gradient and no autocast.

    `out` has dense rows. `addend` is one row or a matrix, which may be `out` itself.
    """
    chosen = reference.product
    if is_faster(left, right.T, None) and (out is None or out.stride(1) == 1):
        chosen = _KERNELS.on_cpu()
    return chosen(left, right, out, addend, scale)


def _check(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.check_one_dtype(input=input, weight=weight, bias=bias)
    checks.check_dimensions("weight", weight, outputs=None, inputs=None)
    if input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but must be [..., inputs={weight.shape[1]}]"
        )
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[:1])


def _run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check(input, weight, bias)
    dtype, (columns, depth), rows = input.dtype, weight.shape, input.shape[:-1].numel()
    kernel = reference.product
    if rows * depth * columns and (
        _KERNELS.is_forced_for(input)
        or (input.is_cpu and _KERNELS.serves_cpu() and native.is_faster(rows, depth, columns))
    ):
        kernel = _KERNELS.choose(input.device, (dtype,))
    if dtype.itemsize == 2:
        input, weight, bias = input.float(), weight.float(), None if bias is None else bias.float()
    out = without_grad(_by_rows, kernel, input, weight, bias)
    return out if out.dtype is dtype else out.to(dtype)


def _fake(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checks.check_fake_arguments("input weight bias", (input, weight, bias))
    return input.new_empty(*input.shape[:-1], weight.shape[0])


def _as_rows(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape(shape[:-1].numel(), shape[-1])


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[..., Any], input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        # A frozen layer keeps no activation.
        _, of_input, of_weight = ctx.needs_input_grad[:3]
        ctx.save_for_backward(*savable(input if of_weight else None, weight if of_input else None))
        ctx.is_transposed = weight.dim() == 2 and weight.stride(1) != 1
        ctx.is_direct = call is _unchecked
        return call(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows = _as_rows(grad)
        by_input = by_weight = by_bias = None
        # While torch 2.11 compiles a backward pass, `linear` cannot tell, and would be torch's.
        ours = linear if ctx.is_direct else _OP
        multiply = ours if torch_private.has_storage(grad) else F.linear
        if weight is not None:
            by_input = multiply(grad, weight.T, None)
        if input is not None:
            # A gradient in the weight's own memory order is not copied when it is stored.
            pair = rows.T, _as_rows(input).T
            by_weight = (
                multiply(*pair[::-1], None).T if ctx.is_transposed else multiply(*pair, None)
            )
        if ctx.needs_input_grad[3:] == (True,):
            by_bias = rows.sum(0)
        return None, by_input, by_weight, by_bias


_OP = define("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _run, _fake)
define_gradient(_OP, _run, _Gradient)
