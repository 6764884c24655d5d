"""Attention and GELU on the CPU, for `accelerate`. They serve only plain, eager calls."""

from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import product
from clkernels.backends.native import transformer as native
from clkernels.backends.reference import transformer as reference
from clkernels.ops import replacing
from clkernels.ops.dispatch import Kernels
from clkernels.ops.library import savable

_ATTENTION, _ATTENTION_BACKWARD, _GELU = (
    Kernels(name, {"reference": getattr(reference, name), "cpu": getattr(native, name)})
    for name in ("attention", "attention_backward", "gelu")
)
# Past so many keys, those of one head no longer stay in the cache.
_MOST_KEYS = 2048
_LEAST_QUERIES, _LEAST_ACTIVATIONS = 12, 1 << 17


def attention_is_faster(query: Tensor, key: Tensor, value: Tensor, any_batch: bool = False) -> bool:
    """Whether the kernel can make this attention without a mask, and is faster than torch's.

    With `any_batch`, the answer is the one for a large batch.
    """
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape:
        return False
    samples, heads, queries, width = query.shape
    return (
        key.shape == (samples, heads, key.shape[2], width)
        and query.numel() * key.shape[2] >= (1 if any_batch else product.LEAST_WORK)
        and queries >= _LEAST_QUERIES
        and key.shape[2] <= _MOST_KEYS
        and replacing.are_plain(query, key, value)
        and _ATTENTION.serves_cpu()
        and product.outruns_blas()
    )


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """`F.scaled_dot_product_attention` of fp32 tensors [B, heads, tokens, width], with no mask."""
    return _Attention.apply(query, key, value, query.shape[3] ** -0.5 if scale is None else scale)


def gelu_is_faster(input: Tensor, any_batch: bool = False) -> bool:
    return (
        input.numel() >= (1 if any_batch else _LEAST_ACTIVATIONS)
        and replacing.are_plain(input)
        and input.is_contiguous()
        and _GELU.serves_cpu()
    )


def gelu(input: Tensor) -> Tensor:
    """The exact `F.gelu` of a contiguous fp32 tensor."""
    return _Gelu.apply(input)


def _run(kernels: Kernels, first: Tensor, *more: Any) -> Any:
    return kernels.choose(first.device, (first.dtype,))(first, *more)


class _Attention(torch.autograd.Function):
    """Unlike torch's, it does not keep its output for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*savable(query, key, value))
            ctx.scale = scale
        return _run(_ATTENTION, query, key, value, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs: tuple[Any, ...] = grad, *ctx.saved_tensors, ctx.scale
        if replacing.needs_plain_backward(grad):
            return *reference.attention_backward(*inputs), None
        return *_run(_ATTENTION_BACKWARD, *inputs), None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return _run(_GELU, input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        (input,) = ctx.saved_tensors
        if replacing.needs_plain_backward(grad):
            return reference.gelu(input, grad)
        return _run(_GELU, input.contiguous(), grad)
