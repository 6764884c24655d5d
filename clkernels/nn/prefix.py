"""Prefix tuning of a timm vision transformer, by its own forward pass."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels.ops.accelerating import Accelerating

Prefix = tuple[Tensor, Tensor]
"""Keys and values, each [B, length, heads × head width]."""


class PrefixViT(nn.Module):
    """Freezes a timm ViT, and gives its pooled features [B, d], with prefixes or without.

    The first half of a prefix goes before a block's projected keys, and the second half before its
    values. Where the features are the class token's, the last block computes no other token.

    It keeps the ViT in eval mode. It refuses gradient checkpointing, and a model without exactly
    one call of `scaled_dot_product_attention` in each block.
    """

    def __init__(self, vit: Any) -> None:
        super().__init__()
        known = hasattr(vit, "blocks") and hasattr(vit, "forward_head")
        if not known or not isinstance(getattr(vit, "embed_dim", None), int):
            raise ValueError(
                f"prefix tuning needs a timm vision transformer, and {type(vit).__name__} is none"
            )
        self.vit: Any = vit.requires_grad_(False).eval()
        self.width: int = self.vit.embed_dim
        self.depth = len(self.vit.blocks)

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the frozen network keeps its dropout off
        return self

    def forward(
        self, images: Tensor, prefixes: Tensor | Mapping[int, Tensor] | None = None
    ) -> Tensor:
        """`prefixes` is [L, B, P, d] for the first L blocks, or {block: [B, P, d]}. P is even."""
        if isinstance(prefixes, Tensor):
            prefixes = dict(enumerate(prefixes.unbind()))
        pairs = {
            n: self._halves(n, prefix, images.shape[0]) for n, prefix in (prefixes or {}).items()
        }
        if getattr(self.vit, "grad_checkpointing", False) and torch.is_grad_enabled():
            raise ValueError("a checkpointed block would be run again without its prefix")
        attention = Prefixing(pairs)
        if not torch.compiler.is_compiling() and reads_one_token(self.vit):
            with class_token_only(self.vit, attention):
                tokens = self.vit.forward_features(images)
        elif pairs or not torch.compiler.is_compiling():
            with attention:
                tokens = self.vit.forward_features(images)
        else:
            tokens = self.vit.forward_features(images)
        if pairs and attention.calls != self.depth:
            raise ValueError(
                f"prefix tuning needs one scaled_dot_product_attention in each block, but "
                f"{type(self.vit).__name__} made {attention.calls} calls in {self.depth} blocks: "
                "it is no plain vision transformer, or timm's fused attention is off"
            )
        return self.vit.forward_head(tokens, pre_logits=True)

    def _halves(self, block: int, prefix: Tensor, batch: int) -> Prefix:
        if not 0 <= block < self.depth:
            raise ValueError(f"there is a prefix for block {block}, but only {self.depth} blocks")
        if prefix.dim() != 3 or prefix.shape[::2] != (batch, self.width) or prefix.shape[1] % 2:
            raise ValueError(
                f"block {block}'s prefix has shape {tuple(prefix.shape)}, but must be "
                f"[{batch}, an even length, {self.width}]"
            )
        keys, values = prefix.tensor_split(2, 1)
        return keys, values


def reads_one_token(vit: Any) -> bool:
    """Only timm's plain classes are known to treat each token alone outside the attention."""
    if type(vit).__name__ != "VisionTransformer" or not len(getattr(vit, "blocks", ())):
        return False
    last = vit.blocks[-1]
    parts = (vit, last, getattr(last, "attn", None), getattr(last, "mlp", None))
    names = [type(part).__name__ for part in parts if type(part).__module__.startswith("timm.")]
    return (
        names[:3] == ["VisionTransformer", "Block", "Attention"]
        and names[3:] in (["Mlp"], ["GluMlp"], ["SwiGLU"])
        and vit.global_pool == "token"
        and last.attn.fused_attn
        and hasattr(last.attn.qkv, "out_features")
    )


@contextlib.contextmanager
def class_token_only(vit: Any, attention: "Prefixing | None" = None) -> Iterator[None]:
    """Within the block, the last block of a ViT that `reads_one_token` computes no other."""
    attention = attention or Prefixing({})
    with vit.blocks[-1].register_forward_pre_hook(attention.keep_first_token), attention:
        yield


class Prefixing(Accelerating):
    """Puts each block's prefix before the keys and values of its attention, and accelerates."""

    def __init__(self, prefixes: Mapping[int, Prefix]) -> None:
        super().__init__()
        self.prefixes = prefixes
        self.calls = 0
        self.dropped: list[Prefix] = []

    def keep_first_token(self, block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """All that the other tokens give the first is their keys and values: one more prefix."""
        if torch.compiler.is_compiling():  # the traced attention would not see what is noted here
            return args
        if args[0].shape[1] == 1:  # An enclosing block has dropped them already.
            return args
        tokens, attn = args[0], block.attn
        start, bias = attn.qkv.out_features // 3, attn.qkv.bias
        if type(attn.qkv) is nn.Linear:
            bias = None if bias is None else bias[start:]
            both = F.linear(block.norm1(tokens[:, 1:]), attn.qkv.weight[start:], bias)
        else:  # with an adapter, say
            both = attn.qkv(block.norm1(tokens[:, 1:]))[..., start:]
        keys, values = both.chunk(2, 2)
        self.dropped = [(attn.k_norm(keys.unflatten(2, (attn.num_heads, -1))).flatten(2), values)]
        return tokens[:, :1], *args[1:]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        extra = [self.prefixes[self.calls]] if self.calls in self.prefixes else []
        extra, self.dropped = extra + self.dropped, []
        self.calls += 1
        if not extra:
            return super().__torch_function__(func, types, args, kwargs)
        queries, *unprefixed = args[:3]
        keys, values = (
            torch.cat([*(_by_head(pair[side], tensor) for pair in extra), tensor], 2)
            for side, tensor in enumerate(unprefixed)
        )
        if (mask := kwargs.get("attn_mask")) is not None:
            added = keys.shape[2] - unprefixed[0].shape[2]
            kwargs = kwargs | {"attn_mask": F.pad(mask, (added, 0), value=mask.dtype == torch.bool)}
        return super().__torch_function__(func, types, (queries, keys, values, *args[3:]), kwargs)


def _by_head(prefix: Tensor, like: Tensor) -> Tensor:
    return prefix.to(like.dtype).unflatten(2, (like.shape[1], like.shape[3])).transpose(1, 2)
