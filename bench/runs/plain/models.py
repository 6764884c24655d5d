"""The built-in models and a prefix-tuned ViT, in torch's and timm's own layers."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.runs.cases import Case
from bench.runs.protocol import Job

# The channels after the stem and after each block.
WIDTHS = {
    "resnet18": [64] * 3 + [128] * 2 + [256] * 2 + [512] * 2,
    "slim-resnet18": [20] * 3 + [40] * 2 + [80] * 2 + [160] * 2,
    "resnet32": [16] * 6 + [32] * 5 + [64] * 5,
}


def build(job: Job) -> nn.Sequential:
    """The job's model, on its device. The last layer is the head."""
    name, classes, shape = job.case.model, job.case.classes, job.arrays[0].shape[1:]
    if name == "mlp":
        return _mlp(math.prod(shape), classes).to(job.device)
    widths = WIDTHS[name]
    blocks = [_Block(*pair, name != "resnet32") for pair in itertools.pairwise(widths)]
    stem = [*_normed(shape[0], widths[0], 3), nn.ReLU(inplace=True)]
    head = nn.Linear(widths[-1], classes)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    if name == "resnet32":
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
        nn.init.zeros_(head.bias)
    return model.to(memory_format=torch.channels_last).to(job.device)


def _mlp(inputs: int, classes: int) -> nn.Sequential:
    first, second, head = nn.Linear(inputs, 100), nn.Linear(100, 100), nn.Linear(100, classes)
    for layer in (first, second, head):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), head)


def _normed(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class _Block(nn.Module):
    """Where it widens, its shortcut is a convolution if it `projects`, and else pads with zeros."""

    def __init__(self, before: int, after: int, projects: bool) -> None:
        super().__init__()
        self.added = after - before
        self.first = _normed(before, after, 3, 2 if self.added else 1)
        self.second = _normed(after, after, 3)
        self.projection = _normed(before, after, 1, 2) if self.added and projects else None

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.second(self.first(inputs).relu_())
        if self.projection is not None:
            inputs = self.projection(inputs)
        elif self.added:
            inputs = F.pad(inputs[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return hidden.add_(inputs).relu_()


class PromptedViT(nn.Module):
    """A frozen ViT's class token. Prefixes [B, blocks, P, d] go before the keys and the values."""

    def __init__(self, case: Case) -> None:
        import timm  # It would add to the other models' peak memory.

        super().__init__()
        sizes: dict[str, Any] = {
            "num_classes": 0,
            "img_size": case.image_size,
            "dynamic_img_size": False,
        }
        vit = timm.create_model(case.model, case.weights == "pretrained", **sizes)
        self.vit: Any = vit.requires_grad_(False).eval()

    def forward(self, inputs: Tensor, prefixes: Tensor | None = None) -> Tensor:
        vit, patches = self.vit, self.vit.patch_embed(inputs)
        tokens = torch.cat([vit.cls_token.expand(len(inputs), -1, -1), patches], 1) + vit.pos_embed
        for number, block in enumerate(vit.blocks):
            if prefixes is None or number >= prefixes.shape[1]:
                tokens = block(tokens)
            else:
                tokens = tokens + _attend(block.attn, block.norm1(tokens), prefixes[:, number])
                tokens = tokens + block.mlp(block.norm2(tokens))
        return vit.norm(tokens[:, 0])


def _attend(attention: Any, tokens: Tensor, prefix: Tensor) -> Tensor:
    queries, *own = attention.qkv(tokens).chunk(3, 2)
    keys, values = (torch.cat(pair, 1) for pair in zip(prefix.chunk(2, 1), own, strict=True))
    heads = [
        part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for part in (queries, keys, values)
    ]
    mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2])
    return attention.proj(mixed.transpose(1, 2).flatten(2))
