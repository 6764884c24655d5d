"""The 3 × 3 convolution by Winograd's transforms, which need a quarter of the multiplications."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels import torch_private
from clkernels.backends.native import convolution as native
from clkernels.backends.reference import convolution as reference
from clkernels.backends.reference.convolution import Epilogue, Geometry
from clkernels.ops import checks, replacing
from clkernels.ops.dispatch import Kernels
from clkernels.ops.library import define, define_gradient, savable, without_grad

_FORWARD_KERNELS = Kernels("conv3x3", {"reference": reference.forward, "cpu": native.forward})
_BACKWARD_KERNELS = Kernels(
    "conv3x3_backward", {"reference": reference.backward, "cpu": native.backward}
)


def conv3x3(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1
) -> Tensor:
    """`F.conv2d` with a zero padding of 1, to rounding. It is that wherever that is faster.

    The kernel is Winograd's F(4×4, 3×3), or F(4, 2) on every second pixel at a stride of 2. torch
    serves small images, few channels, 16-bit tensors, and calls under autocast, `torch.func` or
    another tracer than `torch.compile`. `use_backend("cpu")` forces the kernel.

    The error is relative to a pixel's neighbours: a NaN or an infinity makes NaN of up to 8 × 8
    outputs around it, or 16 × 16 in a strided layer's gradient, but of no other sample's. A
    sample's result is the same for every thread count and in every batch. A frozen layer keeps no
    activation, and each thread keeps a workspace between calls, about 20 MB after ResNet-18.

    Args:
        input: [B, in, H, W] or [in, H, W]. Channels-last is the quicker memory format.
        weight: [out, in, 3, 3].
        bias: [out].
        stride: 1 or 2.
    """
    if torch.compiler.is_compiling():
        is_op = replacing.is_compiled_on_cpu(input)
    elif not (is_op := _FORWARD_KERNELS.is_forced_for(input)):
        pays = not torch_private.dispatch_modes() and _pays(input.shape, weight.shape, stride)
        if pays is None or weight.is_meta:  # torch lets a weight without data pass.
            _check(input, weight, bias, stride)
        if pays and is_faster(input, weight, bias, stride):
            return by_kernel(input, weight, bias, stride)
    if is_op and input.dim() == 3:
        return _FORWARD(input[None], weight, bias, stride)[0]
    if is_op:
        return _FORWARD(input, weight, bias, stride)
    try:
        return F.conv2d(input, weight, bias, stride, 1)
    except RuntimeError:
        _check(input, weight, bias, stride)  # It names the argument.
        raise


@functools.lru_cache(maxsize=1024)
def _pays(shape: torch.Size, filters: torch.Size, stride: int) -> bool | None:
    """Whether the kernel is faster on these shapes, or None if they are not the op's.

    It is remembered, since a small convolution takes only ten times as long as this.
    """
    if len(shape) not in (3, 4) or filters[1:] != (shape[-3], 3, 3) or stride not in (1, 2):
        return None
    return len(shape) == 4 and native.is_faster(shape, filters[0], stride)


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> bool:
    """Whether the arguments are sound and plain, and the kernel is faster on them than torch."""
    return bool(
        replacing.are_plain(input, weight, bias)
        and _pays(input.shape, weight.shape, stride)
        and (bias is None or bias.shape == weight.shape[:1])
        and _FORWARD_KERNELS.serves_cpu()
    )


def by_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """The convolution of arguments for which `is_faster` holds, which need no further check."""
    return replacing.call(_FORWARD, _Gradient, _unchecked, input, weight, bias, stride)


def with_epilogue(input: Tensor, weight: Tensor, after: Epilogue, stride: int) -> Tensor:
    """The convolution and what follows it in one pass, with no gradient. `is_faster` must hold."""
    return _FORWARD_KERNELS.on_cpu()(input, weight, after, _geometry(input, weight, stride))


def output_shape(input_shape: Sequence[int], outputs: int, stride: int) -> tuple[int, ...]:
    return Geometry(input_shape, stride, torch.contiguous_format).output_shape(outputs)


def _unchecked(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return with_epilogue(input, weight, Epilogue(bias), stride)


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> None:
    checks.check_one_dtype(input=input, weight=weight, bias=bias)
    checks.check_dimensions("weight", weight, outputs=None, inputs=None, height=3, width=3)
    batch = input[None] if input.dim() == 3 else input
    checks.check_dimensions(
        "input", batch, batch=None, inputs=weight.shape[1], height=None, width=None
    )
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[:1])
    _check_stride(stride)


def _check_stride(stride: int) -> None:
    if stride not in (1, 2):
        raise ValueError(f"stride must be 1 or 2, not {stride!r}")


def _geometry(input: Tensor, weight: Tensor, stride: int) -> Geometry:
    """As in torch, the results have their channels last if either operand has."""
    return Geometry(
        input.shape, stride, _layout(_has_channels_last(input) or _has_channels_last(weight))
    )


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _has_channels_last(tensor: Tensor) -> bool:
    """Whether the strides rise from the channels to the columns, the rows and the samples."""
    _, channels, height, width = tensor.shape
    by_sample, by_channel, by_row, by_column = tensor.stride()
    return (
        0 < channels * by_channel <= by_column
        and width * by_column <= by_row
        and by_channel < height * by_row <= by_sample
    )


def _chosen(kernels: Kernels, like: Tensor, geometry: Geometry, outputs: int) -> Callable[..., Any]:
    shape = geometry.input_shape
    if (
        like.is_cpu
        and outputs
        and all(shape)
        and (kernels.is_forced_for(like) or native.is_faster(shape, outputs, geometry.stride))
    ):
        return kernels.choose(like.device, (like.dtype,))
    return kernels.by_backend["reference"]


def _widened(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.element_size() > 2 else tensor.float()


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    _check(input, weight, bias, stride)
    geometry = _geometry(input, weight, stride)
    kernel = _chosen(_FORWARD_KERNELS, input, geometry, weight.shape[0])
    arguments = _widened(input), _widened(weight), Epilogue(_widened(bias)), geometry
    return without_grad(kernel, *arguments).to(input.dtype)


def _backward(
    grad: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    input_shape: list[int],
    stride: int,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    """The input's gradient if the weight is given, and the weight's if the input is.

    One that is not asked for is empty.
    """
    checks.check_one_dtype(grad=grad, input=input, weight=weight)
    checks.check_dimensions("grad", grad, batch=None, outputs=None, height=None, width=None)
    _check_stride(stride)
    geometry, outputs = Geometry(input_shape, stride, _layout(channels_last)), grad.shape[1]
    checks.check_shape("grad", grad, geometry.output_shape(outputs))
    if input is not None:
        checks.check_shape("input", input, tuple(input_shape))
    if weight is not None:
        checks.check_shape("weight", weight, (outputs, input_shape[1], 3, 3))
    kernel = _chosen(_BACKWARD_KERNELS, grad, geometry, outputs)
    results = without_grad(kernel, _widened(grad), _widened(input), _widened(weight), geometry)
    by_input, by_weight = (
        grad.new_empty(0)
        if r is None
        else r.to(grad.dtype).contiguous(memory_format=geometry.layout)
        for r in results
    )
    return by_input, by_weight


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    checks.check_fake_arguments("input weight bias", (input, weight, bias))
    geometry = _geometry(input, weight, stride)
    output = input.new_empty(geometry.output_shape(weight.shape[0]))
    return output.contiguous(memory_format=geometry.layout)


def _fake_backward(
    grad: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    input_shape: list[int],
    _stride: int,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    checks.check_fake_arguments("grad input weight", (grad, input, weight))

    def result(operand: Tensor | None, *shape: int) -> Tensor:
        if operand is None:
            return grad.new_empty(0)
        return grad.new_empty(shape).contiguous(memory_format=_layout(channels_last))

    return result(weight, *input_shape), result(input, grad.shape[1], input_shape[1], 3, 3)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> Tensor:
        output, (input, weight, _, stride) = call(*arguments), arguments
        # A frozen layer keeps no activation.
        _, of_input, of_weight = ctx.needs_input_grad[:3]
        ctx.save_for_backward(*savable(input if of_weight else None, weight if of_input else None))
        ctx.geometry, ctx.is_direct = _geometry(input, weight, stride), call is _unchecked
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), geometry = ctx.saved_tensors, ctx.geometry
        if replacing.needs_plain_backward(grad):
            by_input, by_weight = reference.backward(grad, input, weight, geometry)
        elif (
            ctx.is_direct
            and replacing.stays_direct(_BACKWARD_KERNELS, grad, input, weight)
            # Assigning to `.data` can change a saved tensor's shape unnoticed.
            and (input is None or input.shape == geometry.input_shape)
            and (weight is None or weight.shape == (grad.shape[1], geometry.input_shape[1], 3, 3))
        ):
            by_input, by_weight = _BACKWARD_KERNELS.on_cpu()(grad, input, weight, geometry)
        else:
            last = geometry.layout is torch.channels_last
            by_input, by_weight = _BACKWARD(grad, input, weight, *geometry[:2], last)
        return (
            None,
            None if weight is None else by_input,
            None if input is None else by_weight,
            grad.sum((0, 2, 3)) if ctx.needs_input_grad[3] else None,
            None,
        )


_FORWARD = define(
    "conv3x3(Tensor input, Tensor weight, Tensor? bias, int stride) -> Tensor",
    _forward,
    _fake_forward,
)
_BACKWARD = define(
    "conv3x3_backward(Tensor grad, Tensor? input, Tensor? weight, SymInt[] input_shape, "
    "int stride, bool channels_last) -> (Tensor, Tensor)",
    _backward,
    _fake_backward,
)
define_gradient(_FORWARD, _forward, _Gradient)
