"""Reading a transformers checkpoint of ViT or DINOv2 as timm's `VisionTransformer`."""

import functools
import re
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from cltrain.data.augment import ImageFormat
from cltrain.errors import InputError

_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")


def build(config: dict[str, Any], classes: int) -> nn.Module:
    """The timm model that has the architecture of a `config.json`, with random weights."""
    kind = config.get("model_type")
    if kind not in ("vit", "dinov2"):
        raise InputError(
            f"the checkpoint's model_type is {kind!r}, which is no ViT that can be read: only vit "
            "and dinov2 are. For other models, give a timm name"
        )
    if config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise InputError("the checkpoint's MLP is not the plain GELU one: give its timm name")
    # What a config.json leaves out has transformers' default.
    width, dino = config.get("hidden_size", 768), kind == "dinov2"
    hidden = config.get("intermediate_size", 3072)
    return VisionTransformer(
        img_size=config.get("image_size", 224),
        patch_size=config.get("patch_size", 14 if dino else 16),
        in_chans=config.get("num_channels", 3),
        num_classes=classes,
        embed_dim=width,
        depth=config.get("num_hidden_layers", 12),
        num_heads=config.get("num_attention_heads", 12),
        mlp_ratio=config.get("mlp_ratio", 4)
        if dino
        else (hidden + 0.5) / width,  # timm rounds down
        qkv_bias=config.get("qkv_bias", True),
        init_values=1.0 if dino else None,
        norm_layer=functools.partial(
            nn.LayerNorm, eps=config.get("layer_norm_eps", 1e-6 if dino else 1e-12)
        ),
    )


def image_format(config: dict[str, Any], preprocessor: dict[str, Any]) -> ImageFormat:
    """The size and the statistics of the images that the checkpoint was trained on."""
    size = preprocessor.get("crop_size") or config.get("image_size", 224)
    dino, channels = config["model_type"] == "dinov2", config.get("num_channels", 3)
    return ImageFormat(
        size["height"] if isinstance(size, dict) else size,
        preprocessor.get("image_mean", (0.485, 0.456, 0.406) if dino else (0.5,) * channels),
        preprocessor.get("image_std", (0.229, 0.224, 0.225) if dino else (0.5,) * channels),
    )


def renamed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With timm's keys, and query, key and value joined. Any other layout is returned as it is."""
    if not any(key.endswith("embeddings.cls_token") for key in state):
        return state
    converted = {}
    for key, value in state.items():
        for pattern, name in _NAMES.items():
            key = re.sub(pattern, name, key)
        if not key.startswith(_UNUSED):
            converted[key] = value
    for key in [key for key in converted if ".attention.attention.query." in key]:
        parts = [key.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in converted for part in parts):
            joined = torch.cat([converted.pop(part) for part in parts])
            converted[key.replace("attention.attention.query", "attn.qkv")] = joined
    return converted
