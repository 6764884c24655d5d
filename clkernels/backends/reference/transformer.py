import torch
import torch.nn.functional as F
from torch import Tensor


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return (scale * query @ key.mT).softmax(-1) @ value


def attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> list[Tensor]:
    weights, by_weights = (scale * query @ key.mT).softmax(-1), grad @ value.mT
    by_scores = scale * weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
    return [by_scores @ key, by_scores.mT @ query, weights.mT @ grad]


def gelu(input: Tensor, grad: Tensor | None = None) -> Tensor:
    """The GELU of the inputs, or with `grad`, their gradient."""
    return F.gelu(input) if grad is None else torch.ops.aten.gelu_backward(grad, input)
