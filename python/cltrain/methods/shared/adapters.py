"""Small trained parts for a frozen timm ViT."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cltrain.errors import InputError


def blocks_of(vit: Any, needed_by: str) -> list[Any]:
    """The blocks of a plain timm ViT. Any other model is refused."""
    blocks = list(getattr(vit, "blocks", []))
    plain = all(
        type(block).__name__ == "Block"
        and type(getattr(getattr(block, "attn", None), "qkv", None)) is nn.Linear
        for block in blocks
    )
    if not (blocks and plain and hasattr(vit, "forward_head")):
        raise InputError(f"{needed_by} needs a ViT as its --model, such as facebook/dinov2-small")
    return blocks


class _Beside(nn.Module):
    """AdaptFormer: a narrow branch beside a block's MLP, which starts as zero."""

    def __init__(self, main: nn.Module, width: int) -> None:
        super().__init__()
        self.main, self.down, self.up = main, nn.Linear(width, 64), nn.Linear(64, width)
        for param in (self.down.bias, *self.up.parameters()):
            nn.init.zeros_(param)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = F.dropout(self.down(tokens).relu(), 0.1, self.training)
        return self.main(tokens) + 0.1 * self.up(hidden)


class _ScaleShift(nn.Module):
    """SSF: a scale and a shift for each channel, which start as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(tokens), tokens, self.scale.to(tokens))


def adapt_vit(vit: Any, kind: str) -> None:
    """Freezes all but the head, and adds adaptformer's or ssf's parts. No feature changes yet."""
    blocks, device = blocks_of(vit, "--method.adapter"), next(vit.parameters()).device
    vit.requires_grad_(False).get_classifier().requires_grad_(True)
    if kind == "adaptformer":
        for block in blocks:
            main = nn.Sequential(block.norm2, block.mlp, block.ls2)
            block.mlp = _Beside(main, vit.embed_dim)
            block.norm2, block.ls2 = nn.Identity(), nn.Identity()
    else:
        for name, layer in list(vit.named_modules()):
            is_wrapped = isinstance(layer, nn.Linear | nn.LayerNorm) or name == "patch_embed.norm"
            if is_wrapped and layer is not vit.get_classifier():
                width = len(layer.weight) if hasattr(layer, "weight") else vit.embed_dim
                vit.set_submodule(name, nn.Sequential(layer, _ScaleShift(width)))
    vit.to(device)
