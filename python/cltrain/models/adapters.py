"""Which of a model's weights train: --freeze, LoRA, and the adapters for a frozen timm ViT."""

import importlib.util
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cltrain.errors import InputError
from cltrain.models.network import Network
from cltrain.options.run import ModelOptions


def restrict_training(network: Network, config: ModelOptions) -> None:
    """Freezes all but the head if the options ask for that, and adds the adapters."""
    if not (config.freeze or config.lora):
        return
    if network.head is None:
        raise InputError("--freeze and --lora need a model that ends in an nn.Linear, its head")
    network.model.requires_grad_(False)
    if config.lora:
        _add_adapters(network.model, network.head, config.lora)
    network.head.requires_grad_(True)
    network.keeps_eval_mode = True


def _add_adapters(model: nn.Module, head: nn.Linear, rank: int) -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError("--lora needs its package: pip install peft")
    import peft  # It takes seconds to load.

    names = [
        re.escape(name)
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d)
        and layer is not head
        and getattr(layer, "groups", 1) == 1
    ]
    if not names:
        raise InputError("--lora found no linear or convolutional layer before the model's head")
    adapters = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(names))
    peft.inject_adapter_in_model(adapters, model)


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


def adapt(vit: Any, kind: str) -> None:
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


class LowRankKeysAndValues(nn.Module):
    """An attention's projection, with B·A added to the weights of its keys and values."""

    down: Tensor

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("down", base.weight.new_zeros(rank, base.in_features))
        self.up = nn.Parameter(base.weight.new_zeros(2 * base.out_features // 3, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        added = F.linear(F.linear(tokens, self.down), self.up)
        return self.base(tokens) + F.pad(added, (len(self.up) // 2, 0))

    @torch.no_grad()
    def merge(self) -> None:
        """Moves B·A into the frozen weights, and sets B to zero."""
        self.base.weight[len(self.up) // 2 :] += self.up @ self.down
        self.up.zero_()
