"""Hands a batch normalisation to its C++ kernels. The arguments are those of the reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import DTYPE_CODES, address
from clkernels.backends.reference.batch_norm import Layer, Running


def forward(
    output: Tensor,
    inputs: Tensor,
    residual: Tensor | None,
    layer: Layer,
    running: Running | None,
    eps: float,
) -> Tensor:
    """Fills `output`, and returns each segment's means and inverse deviations."""
    statistics = layer.weight.new_empty(len(layer.sizes), 2, inputs.shape[1])
    modules.load("cpu").batch_norm(
        output.data_ptr(),
        inputs.data_ptr(),
        address(residual),
        *_description(inputs, layer),
        statistics.data_ptr(),
        *((0, 0, 0, None) if running is None else (*map(address, running[:3]), running.momentum)),
        eps,
        torch.get_num_threads(),
    )
    return statistics


def backward(
    input_grad: Tensor,
    residual_grad: Tensor | None,
    grad: Tensor,
    inputs: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    layer: Layer,
) -> tuple[Tensor, Tensor]:
    """Fills `input_grad`, and returns the gradients of the weight and the bias."""
    weight_grad, bias_grad = torch.empty_like(layer.weight), torch.empty_like(layer.bias)
    modules.load("cpu").batch_norm_backward(
        *map(address, (input_grad, residual_grad, grad, inputs, output)),
        *_description(inputs, layer),
        *map(address, (statistics, weight_grad, bias_grad)),
        torch.get_num_threads(),
    )
    return weight_grad, bias_grad


def _description(inputs: Tensor, layer: Layer) -> Sequence[object]:
    """The dtype, the `NormShape` of csrc/cpu/batch_norm_op.h, the weight, the bias and the ReLU."""
    _, channels, *sides = inputs.shape
    positions = math.prod(sides)
    shape = layer.sizes, channels, positions, positions == 1 or not inputs.is_contiguous()
    vectors = layer.weight.data_ptr(), layer.bias.data_ptr()
    return DTYPE_CODES[inputs.dtype], shape, *vectors, layer.relu
