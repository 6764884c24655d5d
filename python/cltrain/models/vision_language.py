"""Reading SigLIP and CLIP in transformers' layout. They embed images and sentences in one space.

The image tower becomes a timm ViT, as other ViTs do, so that every method can work on it.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cltrain.data.augment import ImageFormat
from cltrain.errors import InputError
from cltrain.models import pretrained, text_tower
from cltrain.models.pretrained import Description
from cltrain.models.text_tower import TextTower
from cltrain.options.run import ModelOptions

# For each model_type, what transformers takes where the image processor's file is silent.
_PREPROCESSORS: dict[str, dict[str, Any]] = {
    "siglip": {"resample": 3},
    "clip": {
        "resample": 3,
        "do_center_crop": True,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_OF_IMAGES = "vision_model.", "visual_projection."
# timm's keys for those of the image tower.
_NAMES = {
    r"^vision_model\.": "",
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^pre_layrnorm": "norm_pre",
    r"^post_layernorm": "norm",
    r"^encoder\.layers": "blocks",
    r"layer_norm(\d)": r"norm\1",
    r"self_attn\.out_proj": "attn.proj",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.mlp": "attn_pool.mlp",
    r"^visual_projection": "fc_norm.projection",
}


class Embedding(nn.Module):
    """From the image tower's pooled tokens to its features, which all have one length."""

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection = projection

    def forward(self, pooled: Tensor) -> Tensor:
        return text_tower.FEATURE_LENGTH * F.normalize(self.projection(pooled).float())


def has_two_towers(described: Description | None) -> bool:
    """Whether a description is of SigLIP or CLIP in transformers' layout, and not in timm's."""
    config = (described and described["config"]) or {}
    return config.get("model_type") in _PREPROCESSORS and "architecture" not in config


def completed(name: str, described: Description) -> Description:
    """The description, with transformers' defaults and the images of the model's own processor."""
    config, revision = described["config"] or {}, described["revision"]
    if config["model_type"] == "siglip":  # It reads neither, and their defaults give a warning.
        unused = {"bos_token_id": None, "eos_token_id": None}
        config = config | {"text_config": (config.get("text_config") or {}) | unused}
    with pretrained._reading(name):
        config = json.loads(text_tower.parsed_config(config).to_json_string(use_diff=False))
        # transformers 5 saves a whole processor's settings in one file.
        files = "processor_config.json", pretrained._PREPROCESSOR
        whole, alone = (_settings(name, file, revision) for file in files)
    own = _PREPROCESSORS[config["model_type"]] | whole.get("image_processor", alone)
    found = pretrained._of_transformers(config["vision_config"], own)
    return found | {"config": config, "revision": revision}


def image_tower(
    config: ModelOptions, classes: int, described: Description, *, embeds: bool
) -> tuple[nn.Module, ImageFormat]:
    """As `pretrained.build`. Unless it `embeds`, its features are its pooled tokens."""
    model = _vit_of(described["config"] or {}, classes, embeds=embeds)
    if config.weights != "random":
        given = _with_timm_keys(_weights(config, described))
        wanted = (key for key in model.state_dict() if not key.startswith("head."))
        model.load_state_dict({key: given[key] for key in wanted}, strict=False)
    images, patch = ImageFormat(*described["images"]), model.patch_embed.patch_size[0]
    if config.image_size not in (None, images.size):
        images = images._replace(size=patch * max(1, round(config.image_size / patch)))
    if model.patch_embed.img_size != (images.size, images.size):
        model.set_input_size((images.size, images.size))
    return model, images


def embedded(model: Any, inputs: Tensor) -> Tensor:
    """The features of an image tower, whatever a method has made of its head."""
    return model.forward_head(model.forward_features(inputs), pre_logits=True)


def read_text_tower(
    config: ModelOptions, described: Description, template: str, device: torch.device
) -> TextTower:
    """The text tower with its weights and its tokenizer."""
    name, revision = config.model, described["revision"]
    with pretrained._reading(name):
        if (file := pretrained._find(name, "tokenizer.json", revision)) is None:
            raise InputError(
                f"{name} has no tokenizer.json, which its text tower needs: copy that file from "
                "the published model into its folder"
            )
        tokenizer = file.read_text("utf-8")
        settings = pretrained._json(pretrained._file(name, "tokenizer_config.json", revision))
    padding = settings.get("pad_token")
    weights = {
        key: value.to(device, torch.float32, copy=True)
        for key, value in _weights(config, described).items()
        if not key.startswith(_OF_IMAGES)
    }
    padding = padding["content"] if isinstance(padding, dict) else padding
    return TextTower(described["config"] or {}, weights, tokenizer, padding, template, {})


def _settings(name: str, file: str, revision: str | None) -> dict[str, Any]:
    found = pretrained._find(name, file, revision)
    return pretrained._json(found) if found else {}


def _vit_of(config: dict[str, Any], classes: int, *, embeds: bool) -> Any:
    import timm

    vision, is_clip = config["vision_config"], config["model_type"] == "clip"
    if (activation := vision["hidden_act"]) not in _ACTIVATIONS:
        raise InputError(f"the image tower's hidden_act is {activation!r}: give its timm name")
    width = vision["hidden_size"]
    model: Any = timm.models.VisionTransformer(
        img_size=vision["image_size"],
        patch_size=vision["patch_size"],
        in_chans=vision["num_channels"],
        num_classes=classes,
        global_pool="token" if is_clip else "map",
        embed_dim=width,
        depth=vision["num_hidden_layers"],
        num_heads=vision["num_attention_heads"],
        mlp_ratio=(vision["intermediate_size"] + 0.5) / width,  # timm rounds the product down.
        class_token=is_clip,
        pre_norm=is_clip,
        act_layer=_ACTIVATIONS[activation],
        norm_layer=functools.partial(nn.LayerNorm, eps=vision["layer_norm_eps"]),
    )
    if embeds and is_clip:
        model.fc_norm = Embedding(nn.Linear(width, config["projection_dim"], bias=False))
        model.head = nn.Linear(config["projection_dim"], classes)
    elif embeds:
        model.fc_norm = Embedding(nn.Identity())
    return model


def _weights(config: ModelOptions, described: Description) -> dict[str, Tensor]:
    """Of both towers, under transformers' keys."""
    with pretrained._reading(config.model):
        files = [Path(config.weights).expanduser()]
        if config.weights == "pretrained":
            files = pretrained._weight_files(config.model, described["revision"])
        wanted = text_tower.without_weights(described["config"] or {}).state_dict()
    state = {
        key: value
        for file in files
        for key, value in pretrained._state_in(file).items()
        if not key.endswith("position_ids")  # Older checkpoints hold these constants.
    }
    pretrained._check_fit(files[0], state, wanted)
    return state


def _with_timm_keys(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The image tower's weights, with query, key and value joined and split as timm has them."""
    own = {}
    for key, value in state.items():
        if key.startswith(_OF_IMAGES):
            for pattern, name in _NAMES.items():
                key = re.sub(pattern, name, key)
            own[key] = value
    for key, value in list(own.items()):
        if ".self_attn.q_proj." in key:
            parts = [own[key.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            own[key.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
        elif key.startswith("head.attention.in_proj_"):
            kind, width = key.rpartition("_")[2], len(value) // 3
            own[f"attn_pool.q.{kind}"], own[f"attn_pool.kv.{kind}"] = value[:width], value[width:]
        elif key in ("cls_token", "pos_embed"):
            own[key] = value.view(1, -1, value.shape[-1])
    return own
