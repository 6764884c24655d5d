"""The 3 × 3 convolution by Winograd's transforms, which need a quarter of the multiplications."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.backends.native import convolution as native
from clkernels.backends.reference import convolution as reference
from clkernels.backends.reference.convolution import Epilogue
from clkernels.ops import checks, replacing
from clkernels.ops.dispatch import Kernels
from clkernels.ops.library import define, define_gradient, savable, without_grad

_FORWARD_KERNELS = Kernels("conv3x3", {"reference": reference.forward, "cpu": native.forward})
_BACKWARD_KERNELS = Kernels(
    "conv3x3_backward", {"reference": reference.backward, "cpu": native.backward}
)


def conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d` with a stride and a zero padding of 1, to rounding. It is that where it is faster.

    Args:
        input: [B, in, H, W] or [in, H, W]. Channels-last is the quicker memory format.
        weight: [out, in, 3, 3].
        bias: [out].
    """
    if input.dim() == 3:
        return conv3x3(input[None], weight, bias)[0]
    if torch.compiler.is_compiling():
        if replacing.is_compiled_on_cpu(input):
            return OP(input, weight, bias)
    elif _FORWARD_KERNELS.is_forced_for(input) or is_faster(input, weight, bias):
        return OP(input, weight, bias)
    if weight.shape[2:] != (3, 3):
        _check(input, weight, bias)
    try:
        return F.conv2d(input, weight, bias, 1, 1)
    except RuntimeError:
        _check(input, weight, bias)  # It names the argument.
        raise


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel can make this convolution, and is faster than torch's."""
    shape = weight.shape
    return (
        len(shape) == input.dim() == 4
        and 9 * input.numel() * shape[0] >= native.LEAST_WORK
        and shape[1:] == (input.shape[1], 3, 3)
        and (bias is None or bias.shape == shape[:1])
        and replacing.are_plain(input, weight, bias)
        and _FORWARD_KERNELS.serves_cpu()
        and native.is_faster(*input.shape, shape[0])
    )


def with_epilogue(input: Tensor, weight: Tensor, after: Epilogue) -> Tensor:
    """The convolution and what follows it in one pass, with no gradient. `is_faster` must hold."""
    _check(input, weight, after.bias)
    kernel = _FORWARD_KERNELS.choose(input.device, (input.dtype,))
    return without_grad(kernel, input, weight, after, _layout(input, weight))


def _check(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.check_one_dtype(input=input, weight=weight, bias=bias)
    checks.check_dimensions("weight", weight, outputs=None, inputs=None, height=3, width=3)
    checks.check_dimensions(
        "input", input, batch=None, inputs=weight.shape[1], height=None, width=None
    )
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[:1])


def _layout(input: Tensor, weight: Tensor) -> torch.memory_format:
    """As in torch, the results have their channels last if either operand has."""
    last = _has_channels_last(input) or _has_channels_last(weight)
    return torch.channels_last if last else torch.contiguous_format


def _has_channels_last(tensor: Tensor) -> bool:
    """Whether the strides rise from the channels to the columns, the rows and the samples."""
    _, channels, height, width = tensor.shape
    by_sample, by_channel, by_row, by_column = tensor.stride()
    return (
        0 < channels * by_channel <= by_column
        and width * by_column <= by_row
        and by_channel < height * by_row <= by_sample
    )


def _chosen(kernels: Kernels, images: Tensor, inputs: int, outputs: int) -> Callable[..., Any]:
    samples, _, height, width = images.shape
    if samples * inputs * outputs * height * width and (
        kernels.is_forced_for(images)
        or (images.is_cpu and native.is_faster(samples, inputs, height, width, outputs))
    ):
        return kernels.choose(images.device, (images.dtype,))
    return kernels.by_backend["reference"]


def _widened(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.element_size() > 2 else tensor.float()


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check(input, weight, bias)
    kernel = _chosen(_FORWARD_KERNELS, input, weight.shape[1], weight.shape[0])
    arguments = _widened(input), _widened(weight), Epilogue(_widened(bias)), _layout(input, weight)
    return without_grad(kernel, *arguments).to(input.dtype)


def _backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, channels_last: bool
) -> tuple[Tensor, Tensor]:
    """The input's gradient if the weight is given, and the weight's if the input is.

    The other one is empty.
    """
    checks.check_one_dtype(grad=grad, input=input, weight=weight)
    checks.check_dimensions("grad", grad, batch=None, outputs=None, height=None, width=None)
    (batch, outputs, height, width), inputs = grad.shape, None
    if input is not None:
        checks.check_dimensions(
            "input", input, batch=batch, inputs=None, height=height, width=width
        )
        inputs = input.shape[1]
    if weight is not None:
        checks.check_dimensions("weight", weight, outputs=outputs, inputs=inputs, height=3, width=3)
        inputs = weight.shape[1]
    kernel = _chosen(_BACKWARD_KERNELS, grad, inputs or 0, outputs)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    results = without_grad(kernel, _widened(grad), _widened(input), _widened(weight), layout)
    by_input, by_weight = (grad.new_empty(0) if r is None else r.to(grad.dtype) for r in results)
    return by_input, by_weight


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checks.check_fake_arguments("input weight bias", (input, weight, bias))
    output = input.new_empty(input.shape[0], weight.shape[0], *input.shape[2:])
    return output.contiguous(memory_format=_layout(input, weight))


def _fake_backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, channels_last: bool
) -> tuple[Tensor, Tensor]:
    checks.check_fake_arguments("grad input weight", (grad, input, weight))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    by_input, by_weight = grad.new_empty(0), grad.new_empty(0)
    if weight is not None:
        by_input = grad.new_empty(grad.shape[0], weight.shape[1], *grad.shape[2:])
        by_input = by_input.contiguous(memory_format=layout)
    if input is not None:
        by_weight = grad.new_empty(grad.shape[1], input.shape[1], 3, 3)
        by_weight = by_weight.contiguous(memory_format=layout)
    return by_input, by_weight


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[..., Any], input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        output = call(input, weight, bias)
        # A frozen layer keeps no activation.
        _, of_input, of_weight = ctx.needs_input_grad[:3]
        ctx.save_for_backward(*savable(input if of_weight else None, weight if of_input else None))
        ctx.layout = _layout(input, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        if replacing.needs_plain_backward(grad):
            by_input, by_weight = reference.backward(grad, input, weight, ctx.layout)
        else:
            by_input, by_weight = _BACKWARD(grad, input, weight, ctx.layout is torch.channels_last)
        return (
            None,
            None if weight is None else by_input,
            None if input is None else by_weight,
            grad.sum((0, 2, 3)) if ctx.needs_input_grad[3:] == (True,) else None,
        )


OP = define("conv3x3(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _forward, _fake_forward)
_BACKWARD = define(
    "conv3x3_backward(Tensor grad, Tensor? input, Tensor? weight, bool channels_last) "
    "-> (Tensor, Tensor)",
    _backward,
    _fake_backward,
)
define_gradient(OP, _forward, _Gradient)
