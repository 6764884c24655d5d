"""A layer's share of a diagonal Fisher, without storing its per-sample gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import gradient_squares as native
from clkernels.backends.reference import gradient_squares as reference
from clkernels.backends.reference.gradient_squares import Geometry
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import family
from clkernels.ops.library import define
from clkernels.ops.linear import product

_NAME = "accumulate_gradient_squares_"
_KERNELS = family(reference, native, [_NAME])[_NAME]
_POINTWISE = Geometry((1, 1), (0, 0), (0, 0), (1, 1))


def accumulate_gradient_squares_(
    total: Tensor,
    inputs: Tensor,
    grad_output: Tensor,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
) -> None:
    """total += Σ_b (the gradient of a layer's weight for sample b alone)², in place.

    The layer is `F.linear` if `total` is a matrix, and otherwise `F.conv2d` with one group. Each
    sample's gradient is summed over its tokens or pixels and squared, one tile at a time.

    The result is the same in every run, and on the CPU for every thread count.

    Args:
        total: fp32 or fp64, of the weight's shape: [out, in], or [out, in, height, width].
        inputs: the layer's input: [B, ..., in], or [B, in, H, W].
        grad_output: the gradient of the layer's output: [B, ..., out], or [B, out, H′, W′].
        stride, padding, dilation: as for `F.conv2d`.
    """
    for name, tensor in (("total", total), ("inputs", inputs), ("grad_output", grad_output)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if padding == "same" and total.dim() == 4:
        if stride != [1, 1]:
            raise ValueError(f'padding "same" needs stride 1, not {tuple(stride)}')
        spans = [step * (size - 1) for step, size in zip(dilation, total.shape[2:], strict=True)]
        sides = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        sides = _pair("padding", 0 if padding == "valid" else padding) * 2
    with torch.no_grad():
        _OP(total, inputs, grad_output, stride, sides, dilation)


def _pair(name: str, value: object) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, 2) or not all(isinstance(v, int | torch.SymInt) for v in values):
        raise TypeError(f"{name} must be one or two integers, not {value!r}")
    return [values[0], values[-1]]


def _run(
    total: Tensor,
    inputs: Tensor,
    grad_output: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> None:
    dtypes = checks.check_floats(total.device, total=total, inputs=inputs, grad_output=grad_output)
    if total.element_size() < 4:
        raise TypeError(f"total is {total.dtype}, too coarse for a sum: use float32")
    geometry = _geometry(stride, padding, dilation)
    if total.dim() == 2:
        _check_linear(total, inputs, grad_output, geometry)
    else:
        _check_convolution(total, inputs, grad_output, geometry)
    layout.check_no_overlap({"total": [total]}, {"inputs": [inputs], "grad_output": [grad_output]})
    kernel = _KERNELS.choose(total.device, dtypes)
    if not (total.numel() and inputs.numel() and grad_output.numel()):
        return
    with torch.no_grad():
        staged = total.contiguous()
        if total.dim() == 4:
            kernel(staged, inputs, grad_output, geometry)
        elif math.prod(inputs.shape[1:-1]) > 1:
            kernel(staged[..., None, None], _as_image(inputs), _as_image(grad_output), geometry)
        else:
            # With one token a sample, the square of a product is the product of the squares.
            x, g = (t.flatten(1).to(total.dtype).square() for t in (inputs, grad_output))
            product(g.T, x, staged, staged)
    layout.write_back([total], [staged])


def _as_image(tokens: Tensor) -> Tensor:
    """[B, ..., d] as [B, d, 1, tokens], on which a linear layer is a 1 × 1 convolution."""
    return tokens.reshape(len(tokens), 1, -1, tokens.shape[-1]).permute(0, 3, 1, 2)


def _geometry(stride: list[int], padding: list[int], dilation: list[int]) -> Geometry:
    for name, values, count, least in (
        ("stride", stride, 2, 1),
        ("padding", padding, 4, 0),
        ("dilation", dilation, 2, 1),
    ):
        if len(values) != count:
            raise ValueError(f"{name} must have {count} numbers, not {len(values)}")
        if min(values) < least:
            raise ValueError(f"{name} must be at least {least}, not {min(values)}")
    top, left, bottom, right = padding
    return Geometry(
        (stride[0], stride[1]), (top, left), (bottom, right), (dilation[0], dilation[1])
    )


def _check_linear(total: Tensor, inputs: Tensor, grad_output: Tensor, geometry: Geometry) -> None:
    if geometry != _POINTWISE:
        raise ValueError("total is a linear layer's, which has no stride, padding or dilation")
    if inputs.dim() < 2 or inputs.shape[-1] != total.shape[1]:
        found = tuple(inputs.shape)
        raise ValueError(f"inputs has shape {found}, but must be [batch, ..., {total.shape[1]}]")
    checks.check_shape("grad_output", grad_output, (*inputs.shape[:-1], len(total)))


def _check_convolution(
    total: Tensor, inputs: Tensor, grad_output: Tensor, geometry: Geometry
) -> None:
    if total.dim() != 4:
        found = tuple(total.shape)
        raise ValueError(f"total has shape {found}, but must be [out, in] or [out, in, h, w]")
    checks.check_dimensions(
        "inputs", inputs, batch=None, channels=total.shape[1], height=None, width=None
    )
    sides = [
        (size + before + after - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, before, after, dilation in zip(
            inputs.shape[2:], total.shape[2:], *geometry, strict=True
        )
    ]
    if min(sides) < 1:
        raise ValueError(f"inputs of {tuple(inputs.shape[2:])} pixels are smaller than the kernel")
    checks.check_shape("grad_output", grad_output, (len(inputs), len(total), *sides))


def _fake(total: Tensor, inputs: Tensor, grad_output: Tensor, *_: object) -> None:
    checks.check_fake_arguments("total inputs grad_output", (total, inputs, grad_output))


_OP = define(
    f"{_NAME}(Tensor(a!) total, Tensor inputs, Tensor grad_output, SymInt[] stride, "
    "SymInt[] padding, SymInt[] dilation) -> ()",
    _run,
    _fake,
)
