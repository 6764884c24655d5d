"""torch's own convolution, with a 3 × 3 kernel and a padding of 1."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight


class Epilogue(NamedTuple):
    """The output becomes relu(output·scale + bias + residual). The vectors are [out]."""

    bias: Tensor | None = None
    scale: Tensor | None = None
    residual: Tensor | None = None
    relu: bool = False


class Geometry(NamedTuple):
    input_shape: Sequence[int]
    stride: int
    layout: torch.memory_format
    """That of the results."""

    def output_shape(self, outputs: int) -> tuple[int, ...]:
        (samples, _, height, width), stride = self.input_shape, self.stride
        return samples, outputs, (height + stride - 1) // stride, (width + stride - 1) // stride


def forward(input: Tensor, weight: Tensor, after: Epilogue, geometry: Geometry) -> Tensor:
    if after.scale is not None:
        weight = weight * after.scale[:, None, None, None]
    with torch.autocast(input.device.type, enabled=False):
        output = F.conv2d(input, weight, after.bias, geometry.stride, 1)
    output = output if after.residual is None else output + after.residual
    return (output.relu() if after.relu else output).contiguous(memory_format=geometry.layout)


def backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, geometry: Geometry
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if the weight is given, and the weight's if the input is."""
    by_input = by_weight = None
    if weight is not None:
        by_input = conv2d_input(geometry.input_shape, weight, grad, geometry.stride, 1)
    if input is not None:
        shape = grad.shape[1], input.shape[1], 3, 3
        by_weight = conv2d_weight(input, shape, grad, geometry.stride, 1)
    return by_input, by_weight
