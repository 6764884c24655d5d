"""Hands attention and GELU to their C++ kernels. All tensors are fp32."""

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address, with_dense_rows


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    output = _by_token(query)
    _attend([query, key, value, output], scale)
    return output


def attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> list[Tensor]:
    grads = [_by_token(tensor) for tensor in (query, key, value)]
    _attend([query, key, value, grad, *grads], scale)
    return grads


def _by_token(like: Tensor) -> Tensor:
    """[B, heads, tokens, width] with each token's heads together, as the next layer takes them."""
    samples, heads, tokens, width = like.shape
    strides = tokens * heads * width, width, heads * width, 1
    return like.new_empty_strided((samples, heads, tokens, width), strides)


def _attend(tensors: list[Tensor], scale: float) -> None:
    tensors = list(map(with_dense_rows, tensors))
    modules.load("cpu").attention(
        [(tensor.data_ptr(), *tensor.stride()[:3]) for tensor in tensors],
        (*tensors[0].shape[:3], *tensors[1].shape[2:]),
        scale,
        torch.get_num_threads(),
    )


def gelu(input: Tensor, grad: Tensor | None = None) -> Tensor:
    """The GELU of contiguous inputs, or with `grad`, their gradient."""
    out, grad = torch.empty_like(input), None if grad is None else grad.contiguous()
    modules.load("cpu").gelu(
        *map(address, (out, input, grad)), input.numel(), torch.get_num_threads()
    )
    return out
