"""torch's own convolution, with a 3 × 3 kernel, a stride of 1 and a padding of 1."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Epilogue(NamedTuple):
    """The output becomes relu(output·scale + bias + residual). The vectors are [out]."""

    bias: Tensor | None = None
    scale: Tensor | None = None
    residual: Tensor | None = None
    relu: bool = False


def forward(input: Tensor, weight: Tensor, after: Epilogue, layout: torch.memory_format) -> Tensor:
    if after.scale is not None:
        weight = weight * after.scale[:, None, None, None]
    with torch.autocast(input.device.type, enabled=False):
        output = F.conv2d(input, weight, after.bias, padding=1)
    output = output if after.residual is None else output + after.residual
    return (output.relu() if after.relu else output).contiguous(memory_format=layout)


def backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, layout: torch.memory_format
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if the weight is given, and the weight's if the input is."""
    by_input = by_weight = None
    if weight is not None:
        shape = grad.shape[0], weight.shape[1], *grad.shape[2:]
        by_input = torch.nn.grad.conv2d_input(shape, weight, grad, padding=1)
        by_input = by_input.contiguous(memory_format=layout)
    if input is not None:
        shape = grad.shape[1], input.shape[1], 3, 3
        by_weight = torch.nn.grad.conv2d_weight(input, shape, grad, padding=1)
        by_weight = by_weight.contiguous(memory_format=layout)
    return by_input, by_weight
