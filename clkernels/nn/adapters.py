"""AdaptFormer's adapters (Chen et al., 2022), and a frozen timm ViT that runs several sets of them.

A set has one adapter for each block. With x the tokens after a block's attention, before the
LayerNorm, the block gives x + MLP(x) + adapter(x).
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels.nn.prefix import Prefixing, reads_one_token


class Adapter(nn.Module):
    """scale·up(dropout(ReLU(down(x)))), which starts as zero.

    Args:
        width: of the input and the output.
        hidden: the units between them.
        main: a layer to stand beside. Its output is added, so the adapter can take its place.
    """

    def __init__(
        self,
        width: int,
        hidden: int = 64,
        *,
        dropout: float = 0.1,
        scale: float = 0.1,
        main: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if min(width, hidden) < 1:
            raise ValueError(f"width and hidden must be at least 1, not {width} and {hidden}")
        self.main, self.dropout, self.scale = main, dropout, scale
        self.down, self.up = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self._zero()

    def reset_parameters(self) -> None:
        """Makes it a new adapter, in place. `main` stays as it is."""
        self.down.reset_parameters()
        self._zero()

    def _zero(self) -> None:
        for param in (self.down.bias, *self.up.parameters()):
            nn.init.zeros_(param)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = F.dropout(self.down(tokens).relu(), self.dropout, self.training)
        if self.main is None:
            return self.scale * self.up(hidden)
        return self.main(tokens) + self.scale * self.up(hidden)


class AdapterViT(nn.Module):
    """Freezes a timm `VisionTransformer`, and gives its pooled features under sets of adapters.

        backbone = ck.nn.AdapterViT(vit)
        adapters = backbone.new_adapters()
        plain, adapted = backbone(images, [None, adapters])

    The sets share the embedding and the first block. Where the features are the class token's, the
    last block computes no other token. It keeps the ViT in eval mode, and holds no adapter itself.
    """

    def __init__(self, vit: Any) -> None:
        super().__init__()
        blocks = list(getattr(vit, "blocks", ()))
        names = {_timm_name(type(block).forward) for block in blocks}
        trunk = _timm_name(getattr(type(vit), "forward_features", None))
        if names != {"Block.forward"} or trunk != "VisionTransformer.forward_features":
            raise ValueError(
                f"adapters need a timm VisionTransformer with plain blocks, and "
                f"{type(vit).__name__} is none"
            )
        self.vit: Any = vit.requires_grad_(False).eval()
        self.depth = len(blocks)
        self.width: int = vit.head_hidden_size
        """Of the features."""

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # The frozen network keeps its dropout off.
        return self

    def new_adapters(self, hidden: int = 64) -> nn.ModuleList:
        """A set that changes no feature yet, on the ViT's device."""
        adapters = nn.ModuleList(Adapter(self.vit.embed_dim, hidden) for _ in range(self.depth))
        return adapters.to(next(self.vit.parameters()).device)

    def forward(self, images: Tensor, sets: Sequence[nn.ModuleList | None]) -> list[Tensor]:
        """The features [B, width] under each set. None stands for the ViT without adapters."""
        if any(adapters is not None and len(adapters) != self.depth for adapters in sets):
            raise ValueError(f"each set needs one adapter for each of the {self.depth} blocks")
        vit, features = self.vit, []
        shared = self._block(0, vit.norm_pre(vit._pos_embed(vit.patch_embed(images))))
        for adapters in sets:
            attended, tokens = shared
            for index in range(self.depth):
                if index:
                    attended, tokens = self._block(index, tokens)
                if adapters is not None:
                    tokens = tokens + adapters[index](attended)
            features.append(vit.forward_head(vit.norm(tokens), pre_logits=True))
        return features

    def _block(self, index: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens after the block's attention, and after its MLP."""
        block = self.vit.blocks[index]
        if torch.compiler.is_compiling():
            return _halves(block, tokens)
        with Prefixing({}) as attention:
            if index == self.depth - 1 and reads_one_token(self.vit):
                (tokens,) = attention.keep_first_token(block, (tokens,))
            return _halves(block, tokens)


def _halves(block: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    attended = tokens + block.ls1(block.attn(block.norm1(tokens)))
    return attended, attended + block.ls2(block.mlp(block.norm2(attended)))


def _timm_name(function: Any) -> str | None:
    """The function's name if it is that of timm's plain ViT, whose steps `AdapterViT` follows."""
    is_timms = getattr(function, "__module__", None) == "timm.models.vision_transformer"
    return function.__qualname__ if is_timms else None
