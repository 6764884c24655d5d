"""The mode that replaces torch's convolutions, products, attention and GELU by the CPU kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clkernels import torch_private
from clkernels.ops import convolution, linear, replacing, transformer

_ZEROS, _ONES, _TWOS = (((n, n), n, [n, n]) for n in range(3))


class Accelerating(TorchFunctionMode):
    """Within it, kernels replace torch's functions where they are faster.

    Under any other mode it passes each call on, so of nested ones the outermost does the replacing.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement, is_layer = _REPLACEMENTS.get(func), func is F.multi_head_attention_forward
        if (
            not (replacement or is_layer)
            or torch.compiler.is_compiling()
            or torch_private.calls_are_watched()
        ):
            return func(*args, **kwargs)
        if replacement is None:
            return self._within(func, types, args, kwargs)
        result = replacement(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _within(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch's attention layer is one function, which makes its products within itself."""
        # Older versions of torch cannot look inside, and there the layer stays as it is.
        if (redispatch := getattr(torch.overrides, "redispatch_function", None)) is None:
            return func(*args, **kwargs)
        with self:
            return redispatch(func, types, args, kwargs)


# Each of these has the signature of torch's function, and returns None to leave the call to that.


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if (step := stride_of(stride, padding, dilation, groups)) and convolution.is_faster(
        input, weight, bias, step
    ):
        return convolution.by_kernel(input, weight, bias, step)
    if weight.shape[2:] == (1, 1) and stride in _TWOS and padding in _ZEROS and groups == 1:
        return _shortcut(input, weight, bias)
    return None


def _shortcut(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """A ResNet's 1 × 1 convolution of every second pixel, as a linear layer on those pixels."""
    if not (replacing.are_plain(input) and input.is_contiguous(memory_format=torch.channels_last)):
        return None
    samples, channels, height, width = input.shape
    pixels = input.as_strided(
        (samples, (height + 1) // 2, (width + 1) // 2, channels),
        (height * width * channels, 2 * width * channels, 2 * channels, 1),
    )
    outputs = _linear(pixels, weight.flatten(1), bias)
    return None if outputs is None else outputs.permute(0, 3, 1, 2)


def stride_of(stride: Any, padding: Any, dilation: Any, groups: int) -> int | None:
    """The stride of `conv3x3` that gives a convolution with these options, if there is one."""
    if groups != 1 or dilation not in _ONES:
        return None
    if stride in _ONES and (padding in _ONES or padding == "same"):
        return 1
    return 2 if stride in _TWOS and padding in _ONES else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return linear.by_kernel(input, weight, bias) if linear.is_faster(input, weight, bias) else None


def _addmm(*args: Any, **options: Any) -> Tensor | None:
    """The `Conv1D` of transformers is a linear layer that calls addmm(bias, input, weight)."""
    if options or len(args) != 3 or args[1].dim() != 2 or args[2].dim() != 2:
        return None
    return _linear(args[1], args[2].T, args[0])


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    any_batch: bool = False,
) -> Tensor | None:
    is_plain = attn_mask is None and not dropout_p and not is_causal
    if is_plain and transformer.attention_is_faster(query, key, value, any_batch):
        return transformer.attention(query, key, value, scale)
    return None


def _gelu(input: Tensor, **options: Any) -> Tensor | None:
    is_exact = options in ({}, {"approximate": "none"})
    return transformer.gelu(input) if is_exact and transformer.gelu_is_faster(input) else None


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.conv2d: _conv2d,
    F.linear: _linear,
    torch.addmm: _addmm,
    F.scaled_dot_product_attention: plain_attention,
    F.gelu: _gelu,
}
