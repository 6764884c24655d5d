"""Passes without gradients through a model whose weights stay as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.nn import prefix
from clkernels.nn.casting import state_of
from clkernels.ops import dispatch, linear, transformer
from clkernels.ops.accelerating import Accelerating, plain_attention


@contextlib.contextmanager
def frozen_passes(
    model: nn.Module, dtype: torch.dtype = torch.float32, device: torch.device | str | None = None
) -> Iterator[None]:
    """Within the block, calls of the model make no graph, and are as fast as that allows.

        with ck.nn.frozen_passes(model.eval(), torch.bfloat16):
            logits = [model(images) for images in batches]

    In 16 bits it is an autocast, which casts each linear layer's weight only once, and on the CPU
    packs it. A write through `.data` within the block cannot be seen. A timm ViT that reads its
    class token computes no other token in its last block, so `forward_features` gives just that.
    On the CPU, the size of a batch does not choose the kernel of a product, attention or GELU.

    Args:
        model: any module.
        dtype: float32, bfloat16 or float16.
        device: where the passes run. If not given: where the model's first parameter is.
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
    kind = torch.device(device or next(model.parameters(), torch.empty(0)).device).type
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if dtype is not torch.float32:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        stack.enter_context(_Frozen(kind))
        if prefix.reads_one_token(model):
            stack.enter_context(prefix.class_token_only(model))
        yield


class _Frozen(Accelerating):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.casts: dict[int, tuple[Any, ...]] = {}
        """By a weight's id: the weight, its state, its cast, and whether that is packed."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            pass
        elif func is F.linear:
            result = self._linear(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            result = _attention(*args, **kwargs)
        elif func is F.gelu and args and kwargs.get("approximate", "none") == "none":
            is_faster = transformer.gelu_is_faster(args[0], any_batch=True)
            result = transformer.gelu(args[0]) if is_faster else None
        return super().__torch_function__(func, types, args, kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not torch.is_autocast_enabled(self.device_type):
            is_faster = linear.is_faster(input, weight, bias, any_batch=True)
            return linear.by_kernel(input, weight, bias) if is_faster else None
        is_plain = type(weight) is nn.Parameter and type(input) is Tensor and not input.is_nested
        if not is_plain or weight.dtype is not torch.float32 or weight.is_inference():
            return None
        if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:] or not input.numel():
            return None
        dtype = torch.get_autocast_dtype(self.device_type)
        state = state_of(weight), dtype
        if id(weight) not in self.casts or self.casts[id(weight)][1] != state:
            packs = weight.is_cpu and dtype is torch.bfloat16 and torch_private.can_pack_bf16()
            cast = torch_private.packed(weight.to(dtype)) if packs else weight.to(dtype)
            self.casts[id(weight)] = weight, state, cast, packs
        *_, cast, is_packed = self.casts[id(weight)]
        if not is_packed:
            return F.linear(input, cast, bias)
        multiply = dispatch.wrapped("packed_linear", torch_private.packed_linear)
        return multiply(input.to(dtype), cast, None if bias is None else bias.to(dtype))


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    """Our kernel in fp32 takes half the time of torch's in bf16, with the conversions."""
    if not query.is_cpu:
        return None
    wide, key, value = (x.float() if x.element_size() == 2 else x for x in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        result = plain_attention(wide, key, value, *more, **options, any_batch=True)
    return None if result is None else result.to(query.dtype)
