"""Batch normalisation over segments of a batch, with a residual sum and a ReLU, in plain torch.

Every backend gets tensors [B, C, ...] that share one dtype and one dense memory order, in which the
channels come second or last. The per-channel vectors are contiguous, in fp32 or fp64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """What the forward and the backward pass both need to know."""

    sizes: Sequence[int]
    """The number of samples in each segment."""
    weight: Tensor
    bias: Tensor
    relu: bool


class Running(NamedTuple):
    """The running statistics, which the forward pass updates once for each segment."""

    mean: Tensor
    variance: Tensor
    batches: Tensor | None
    """How many batches they have seen. It is needed where there is no momentum."""
    momentum: float | None
    """The share of a new batch. With None, all batches have the same share."""


def forward(
    output: Tensor,
    inputs: Tensor,
    residual: Tensor | None,
    layer: Layer,
    running: Running | None,
    eps: float,
) -> Tensor:
    """Fills `output`, and returns each segment's means and inverse deviations: [segments, 2, C]."""
    parts, statistics = [], []
    for part in inputs.to(layer.weight.dtype).split(list(layer.sizes)):
        variance, mean = torch.var_mean(part, _other_dimensions(part), correction=0)
        statistics.append(torch.stack([mean, (variance + eps).rsqrt()]))
        parts.append(_normalized(part, statistics[-1], layer))
        if running is not None:
            count = part.numel() // len(mean)
            _update(running, mean, variance * (count / (count - 1)))
    total = torch.cat(parts) if residual is None else torch.cat(parts) + residual
    output.copy_(total.relu() if layer.relu else total)
    return torch.stack(statistics)


def backward(
    input_grad: Tensor,
    residual_grad: Tensor | None,
    grad: Tensor,
    inputs: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    layer: Layer,
) -> tuple[Tensor, Tensor]:
    """Fills `input_grad`, and returns the gradients of the weight and the bias.

    `output` and `residual_grad` are given only where the ReLU follows a residual sum.
    """
    if output is not None and residual_grad is not None:
        grad = residual_grad.copy_(grad.masked_fill(output <= 0, 0))
    weight_grad, bias_grad = torch.zeros_like(layer.weight), torch.zeros_like(layer.bias)
    dimensions, wide = _other_dimensions(inputs), layer.weight.dtype
    segments = (t.split(list(layer.sizes)) for t in (input_grad, grad.to(wide), inputs.to(wide)))
    for moments, target, upstream, part in zip(statistics, *segments, strict=True):
        if layer.relu and output is None:
            upstream = upstream.masked_fill(_normalized(part, moments, layer) <= 0, 0)
        mean, inverse = (_per_channel(vector, part) for vector in moments)
        standard, count = (part - mean) * inverse, part.numel() // len(weight_grad)
        by_weight, by_bias = (upstream * standard).sum(dimensions), upstream.sum(dimensions)
        along = (standard * _per_channel(by_weight, part) + _per_channel(by_bias, part)) / count
        target.copy_((upstream - along) * inverse * _per_channel(layer.weight, part))
        weight_grad += by_weight
        bias_grad += by_bias
    return weight_grad, bias_grad


def differentiable(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, sizes: Sequence[int], eps: float
) -> Tensor:
    """The normalisation alone, in at least fp32, for second derivatives."""
    parts = []
    for part in inputs.to(torch.promote_types(inputs.dtype, torch.float32)).split(list(sizes)):
        variance, mean = torch.var_mean(part, _other_dimensions(part), correction=0, keepdim=True)
        parts.append((part - mean) * (variance + eps).rsqrt())
    output = torch.cat(parts)
    output = output if weight is None else output * _per_channel(weight, output)
    return output if bias is None else output + _per_channel(bias, output)


def _normalized(part: Tensor, moments: Tensor, layer: Layer) -> Tensor:
    mean, scale = _per_channel(moments[0], part), _per_channel(moments[1] * layer.weight, part)
    return (part - mean) * scale + _per_channel(layer.bias, part)


def _update(running: Running, mean: Tensor, variance: Tensor) -> None:
    """Writes through `.data`: as in torch's own layer, autograd is not told of the change."""
    share: Tensor | float | None = running.momentum
    if running.batches is not None:
        batches = running.batches.data.add_(1)
        share = 1 / batches.to(mean.dtype) if share is None else share
    assert share is not None
    for kept, new in ((running.mean.data, mean), (running.variance.data, variance)):
        kept.mul_(1 - share).add_(share * new)


def _other_dimensions(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))
