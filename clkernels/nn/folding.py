"""A convolution with the BatchNorm after it, which in eval mode is folded into its last pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.nn import acceleration
from clkernels.nn.batch_norm import batch_norm_act, runs_torchs_forward
from clkernels.ops import convolution, replacing
from clkernels.ops.accelerating import stride_of


def conv_norm_act(
    conv: Any,
    norm: Any,
    inputs: Tensor,
    activation: Callable[[Tensor], Tensor] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(norm(conv(inputs)) + residual), in as few passes as possible.

    It is `batch_norm_act` on the convolution's output. Where an accelerated 3 × 3 convolution meets
    a BatchNorm in eval mode and no gradient is recorded, as in scoring, all is one kernel.

    Args:
        conv: a convolutional layer.
        norm: a normalisation layer.
        inputs: the convolution's input.
        activation: a module or a function, or None for none.
        residual: is added before the activation.
    """
    if not (stride := _folded_stride(conv, norm, inputs, residual)):
        return batch_norm_act(norm, conv(inputs), activation, residual)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt_()
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    relu = type(activation) is nn.ReLU and not torch_private.has_hooks(activation)
    after = convolution.Epilogue(norm.bias.addcmul(mean, scale, value=-1), scale, residual, relu)
    outputs = convolution.with_epilogue(inputs, conv.weight, after, stride)
    return outputs if relu or activation is None else activation(outputs)


def _folded_stride(conv: Any, norm: Any, inputs: Tensor, residual: Tensor | None) -> int | None:
    """The stride at which the kernel computes what the two layers would, or None if it cannot."""
    if norm.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not (
        type(conv) is nn.Conv2d
        and type(norm) is nn.BatchNorm2d
        and "forward" not in vars(conv)
        and runs_torchs_forward(norm)
        and not (torch_private.has_hooks(conv) or torch_private.has_hooks(norm))
        and conv.padding_mode == "zeros"
        and acceleration.is_accelerated(conv)
    ):
        return None
    stride = stride_of(conv.stride, conv.padding, conv.dilation, conv.groups)
    if not stride or not convolution.is_faster(inputs, conv.weight, conv.bias, stride):
        return None
    shape = convolution.output_shape(inputs.shape, conv.weight.shape[0], stride)
    vectors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    fits = (
        all(vector is not None and vector.shape == shape[1:2] for vector in vectors)
        and (residual is None or residual.shape == shape)
        and replacing.are_plain(*vectors, residual)
    )
    return stride if fits else None
