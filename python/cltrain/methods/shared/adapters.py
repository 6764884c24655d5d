"""Small trained parts for a frozen timm ViT."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.methods.shared import heads
from cltrain.models.network import Network, Outputs
from cltrain.options.defaults import VIT
from cltrain.options.fields import Count
from cltrain.strategy.base import Strategy, StrategyContext
from cltrain.strategy.terms import Batch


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
            block.mlp = ck.nn.Adapter(vit.embed_dim, main=main)
            block.norm2, block.ls2 = nn.Identity(), nn.Identity()
    else:
        for name, layer in list(vit.named_modules()):
            is_wrapped = isinstance(layer, nn.Linear | nn.LayerNorm) or name == "patch_embed.norm"
            if is_wrapped and layer is not vit.get_classifier():
                width = len(layer.weight) if hasattr(layer, "weight") else vit.embed_dim
                vit.set_submodule(name, nn.Sequential(layer, _ScaleShift(width)))
    vit.to(device)


class Adapted(nn.Module):
    """A frozen ViT with one set of adapters, under a head whose rows serve as directions."""

    def __init__(self, backbone: ck.nn.AdapterViT, width: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.adapters = backbone, backbone.new_adapters(width)
        self.head = nn.Linear(backbone.width, classes, bias=False)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs, [self.adapters])[0])


class AdapterStrategy(Strategy):
    """Trains adapters beside a frozen ViT's MLPs, through a cosine head that does not predict."""

    @dataclass(frozen=True)
    class Options:
        adapter_width: Count = 64
        """The hidden units of each block's adapter."""

    model: Adapted
    accepts = ()
    takes_texts = False
    own_head = temporary_head = has_class_state = joins_batches = True
    defaults = {"model": VIT, "optimizer": "adam", "lr": 2e-4, "schedule": "cosine"}
    ops = "etf_classify", *heads.OPS

    def __init__(self, context: StrategyContext, options: Any) -> None:
        example = context.network.example
        try:
            backbone = ck.nn.AdapterViT(context.network.model)
        except ValueError as error:
            raise InputError(f"{error}. Give a ViT as the --model, such as {VIT}") from error
        model = Adapted(backbone, options.adapter_width, sum(context.task_sizes))
        context.network = Network(model.to(example.device), example, context.network.dtype)
        super().__init__(context, options)

    @torch.no_grad()
    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.clear()
        self.model.head.reset_parameters()
        self.model.scale.fill_(1)

    def forward(self, batch: Batch) -> Outputs:
        features = self.network(batch.inputs).features
        cosines = heads.cosines(self.network, features)[:, : self.seen_classes]
        return Outputs(self.model.scale * cosines, features)
