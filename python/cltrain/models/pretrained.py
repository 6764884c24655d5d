"""Models from timm, the hub or a folder: their weights, and the description that a run stores.

Loading timm takes longer than loading torch, so packages are imported where they are used.
"""

import contextlib
import difflib
import functools
import json
import math
import pickle
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from cltrain.data.augment import ImageFormat
from cltrain.errors import InputError
from cltrain.models import text
from cltrain.options.run import ModelOptions

_PIL_BILINEAR, _PIL_BICUBIC = 2, 3
_PREPROCESSOR = "preprocessor_config.json"
_UNREADABLE = OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError
# timm's keys for those of a ViT or DINOv2 in the transformers layout.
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


class Description(TypedDict):
    """All that is needed to build the model again, and to prepare its images."""

    config: dict[str, Any] | None
    """Its config.json. A timm name has none."""
    revision: str | None
    """The commit of its repository on the hub."""
    images: tuple[Any, ...]
    """The fields of its `ImageFormat`."""
    preprocessing: dict[str, Any]
    """The values of --crop-share, --interpolation and --aspect that it was published with."""
    text: NotRequired[text.TextModel]
    """The tokenizer and the pooling of a text encoder, which has no `images`."""


def check_name(name: str, built_in: list[str]) -> None:
    """Refuses a name that is no timm model, hub name or folder, and suggests the nearest."""
    if "/" in name or Path(name).exists() or _is_timm_name(name):
        return
    import timm

    close = difflib.get_close_matches(name.lower(), [*built_in, *timm.list_models()], n=1)
    raise InputError(
        f"unknown model {name!r}.{f' Did you mean {close[0]!r}?' if close else ''} The choices are "
        f"{', '.join(built_in)}, a timm name, a hub name such as facebook/dinov2-small, "
        "or a folder."
    )


def _is_timm_name(name: str) -> bool:
    if "/" in name:  # timm would take "someone/resnet50" for its own resnet50.
        return False
    import timm

    return timm.is_model(name)


def describe(name: str, *, may_guess: bool = False, most_tokens: int | None = None) -> Description:
    """Reads the model's settings. `may_guess` does without a file that the hub cannot supply."""
    with _reading(name):
        if _is_timm_name(name):
            import timm

            known = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
            return _of_timm(known.to_dict(), None)
        config = _json(file := _file(name, "config.json"))
        revision = None if Path(name).expanduser().is_dir() else file.parent.name
        if "architecture" in config:
            found = _of_timm(config.get("pretrained_cfg", config), config)
        elif text.is_encoder(config):
            own = text.describe(name, revision, config, most_tokens)
            found = Description(config=config, revision=None, images=(), preprocessing={}, text=own)
        else:
            preprocessor = _find(name, _PREPROCESSOR, revision)
            if not (preprocessor or may_guess or _is_known_to_lack(name, revision)):
                raise FileNotFoundError(
                    f"its {_PREPROCESSOR} is not in the cache, and the hub cannot be reached"
                )
            found = _of_transformers(config, _json(preprocessor) if preprocessor else {})
    return found | {"revision": revision}


def _of_timm(settings: dict[str, Any], config: dict[str, Any] | None) -> Description:
    """From timm's `pretrained_cfg`."""
    import timm

    data = timm.data.resolve_data_config(pretrained_cfg=settings)
    size = int(data["input_size"][-1])
    return Description(
        config=config,
        revision=None,
        images=tuple(ImageFormat(size, tuple(data["mean"]), tuple(data["std"]))),
        preprocessing={
            "crop_share": min(1.0, size / math.floor(size / data["crop_pct"])),
            "interpolation": "bilinear" if data["interpolation"] == "bilinear" else "bicubic",
            "aspect": "stretch" if data["crop_mode"] == "squash" else "crop",
        },
    )


def _of_transformers(config: dict[str, Any], preprocessor: dict[str, Any]) -> Description:
    """From config.json and preprocessor_config.json, which is empty if the model has none."""
    is_dino, channels = config.get("model_type") == "dinov2", config.get("num_channels", 3)
    size = preprocessor.get("crop_size") or config.get("image_size", 224)
    size = size["height"] if isinstance(size, dict) else size
    mean = preprocessor.get("image_mean", (0.485, 0.456, 0.406) if is_dino else (0.5,) * channels)
    spread = preprocessor.get("image_std", (0.229, 0.224, 0.225) if is_dino else (0.5,) * channels)
    resized = preprocessor.get("size") or size
    crops = preprocessor.get("do_center_crop", "crop_size" in preprocessor)
    keeps_aspect = "shortest_edge" in resized if isinstance(resized, dict) else crops
    if isinstance(resized, dict):
        resized = resized.get("shortest_edge") or resized.get("height", size)
    size = size if crops else resized
    if not preprocessor.get("do_normalize", True):
        mean, spread = (0.0,) * len(mean), (1.0,) * len(spread)
    # Our pixels lie in [0, 1], so any other scale goes into the statistics.
    rescales = preprocessor.get("do_rescale", True)
    white = 255 * (preprocessor.get("rescale_factor", 1 / 255) if rescales else 1)
    mean, spread = (tuple(value / white for value in part) for part in (mean, spread))
    usual = _PIL_BICUBIC if is_dino else _PIL_BILINEAR
    is_bilinear = preprocessor.get("resample", usual) == _PIL_BILINEAR
    own = {
        "crop_share": min(1.0, size / resized),
        "interpolation": "bilinear" if is_bilinear else "bicubic",
        "aspect": "crop" if keeps_aspect else "stretch",
    }
    images = tuple(ImageFormat(size, mean, spread))
    return Description(
        config=config, revision=None, images=images, preprocessing=own if preprocessor else {}
    )


def _is_known_to_lack(name: str, revision: str | None) -> bool:
    """The cache notes a file that the hub has said it lacks."""
    import huggingface_hub

    return revision is None or (
        huggingface_hub.try_to_load_from_cache(name, _PREPROCESSOR, revision=revision) is not None
    )


def build(
    config: ModelOptions, classes: int, described: Description
) -> tuple[nn.Module, ImageFormat]:
    """The model with a new head, set up for --image-size, and the images that it expects."""
    import timm

    model: Any
    name, published = config.model, config.weights == "pretrained"
    settings, revision = described["config"], described["revision"]
    files = [] if published or config.weights == "random" else [Path(config.weights).expanduser()]
    with _reading(name):
        if settings is None or "architecture" in settings:
            with _timm_source(name, described, published) as source:
                model = timm.create_model(source, published, num_classes=classes)
            if published and model.pretrained_cfg.get("num_classes") == classes:
                model.reset_classifier(classes)  # timm has kept the head, since it fits.
        else:
            model = _vit_of(settings, classes)
            files = _weight_files(name, revision) if published else files
    images = ImageFormat(*described["images"])
    size = config.image_size or images.size
    if hasattr(model, "set_input_size") and hasattr(model, "blocks"):
        patch = model.patch_embed.patch_size[0]
        size = patch * max(1, round(size / patch))
    # At its own size, some versions of timm would give a Swin V2 other windows.
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    if hasattr(model, "set_input_size") and built_for != (size, size):
        model.set_input_size((size, size))  # resamples the position embedding, with antialiasing
    if files:  # only now, so that its position embedding is resampled at most once
        as_published = published and size == images.size
        _load_weights(model, files, as_transformers=as_published)
    return model, images._replace(size=size)


def _vit_of(config: dict[str, Any], classes: int) -> nn.Module:
    """The timm model that has the architecture of a `config.json`, with random weights."""
    import timm

    kind = config.get("model_type")
    if kind not in ("vit", "dinov2"):
        raise InputError(
            f"the checkpoint's model_type is {kind!r}, which is no ViT that can be read: only vit, "
            "dinov2, siglip and clip are. For other models, give a timm name"
        )
    if config.get("hidden_act", "gelu") != "gelu" or config.get("use_swiglu_ffn"):
        raise InputError("the checkpoint's MLP is not the plain GELU one: give its timm name")
    # What a config.json leaves out has transformers' default.
    width, dino = config.get("hidden_size", 768), kind == "dinov2"
    ratio = (config.get("intermediate_size", 3072) + 0.5) / width  # timm rounds the product down.
    eps = config.get("layer_norm_eps", 1e-6 if dino else 1e-12)
    return timm.models.VisionTransformer(
        img_size=config.get("image_size", 224),
        patch_size=config.get("patch_size", 14 if dino else 16),
        in_chans=config.get("num_channels", 3),
        num_classes=classes,
        embed_dim=width,
        depth=config.get("num_hidden_layers", 12),
        num_heads=config.get("num_attention_heads", 12),
        mlp_ratio=config.get("mlp_ratio", 4) if dino else ratio,
        qkv_bias=config.get("qkv_bias", True),
        init_values=1.0 if dino else None,
        norm_layer=functools.partial(nn.LayerNorm, eps=eps),
    )


@contextlib.contextmanager
def _timm_source(name: str, described: Description, with_weights: bool) -> Iterator[str]:
    """What `timm.create_model` takes. Without weights, it needs neither the folder nor the hub."""
    if described["config"] is None:
        yield name
    elif not with_weights:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(described["config"]))
            yield f"local-dir:{folder}"
    elif described["revision"] is None:
        yield f"local-dir:{Path(name).expanduser()}"
    else:
        yield f"hf-hub:{name}@{described['revision']}"


def _weight_files(name: str, revision: str | None) -> list[Path]:
    if whole := _find(name, "model.safetensors", revision):
        return [whole]
    if index := _find(name, "model.safetensors.index.json", revision):
        shards = sorted(set(_json(index).get("weight_map", {}).values()))
        return [_file(name, shard, revision) for shard in shards]
    return [_file(name, "pytorch_model.bin", revision)]


@contextlib.contextmanager
def _reading(source: object) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except InputError:
        raise
    except (*_UNREADABLE, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"{source} could not be loaded ({cause}). Without a network, give --model a folder, "
            "or a timm name and --weights FILE. For images, --model convnet needs no download, and "
            "learns from scratch"
        ) from error


def _find(source: str, name: str, revision: str | None = None) -> Path | None:
    import huggingface_hub

    folder = Path(source).expanduser()
    if folder.is_file():
        raise InputError(
            f"{source} is a file: give it as --weights, and as --model a timm name or its folder"
        )
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.is_absolute() or source.startswith("."):
        raise InputError(f"the model's folder {source} does not exist")
    try:
        return Path(huggingface_hub.hf_hub_download(source, name, revision=revision))
    except huggingface_hub.errors.EntryNotFoundError:
        return None


def _file(source: str, name: str, revision: str | None = None) -> Path:
    if (path := _find(source, name, revision)) is None:
        raise FileNotFoundError(f"its {name} is missing, or the hub cannot be reached")
    return path


def _json(file: Path) -> dict[str, Any]:
    contents = json.loads(file.read_bytes())
    if not isinstance(contents, dict):
        raise ValueError(f"its {file.name} holds no settings")
    return contents


def _state_in(file: Path) -> dict[str, Tensor]:
    import timm

    if not file.is_file():
        raise InputError(f"--weights must be pretrained, random or a file, and {file} is no file")
    with _reading(file):
        try:
            state = timm.models.load_state_dict(str(file))
            return {key: value for key, value in state.items() if isinstance(key, str)}
        except (AttributeError, TypeError) as error:
            raise ValueError("it holds no state dict") from error


def _load_weights(model: Any, files: list[Path], *, as_transformers: bool) -> None:
    import timm

    state = _with_timm_keys(
        {key: value for file in files for key, value in _state_in(file).items()}
    )
    if as_transformers and "pos_embed" in state:
        # DINOv2 stores positions for 518 pixels, and is run at 224 without antialiasing them.
        grid = list(model.patch_embed.grid_size)
        state["pos_embed"] = timm.layers.resample_abs_pos_embed(
            state["pos_embed"], grid, antialias=False
        )
    if isinstance(model, timm.models.VisionTransformer):
        # Brings other layouts and sizes to the model's. What it cannot convert is named below.
        with contextlib.suppress(RuntimeError, ValueError, KeyError, AssertionError):
            # Patches of another size make another network, though timm would resample them.
            patches = {
                k: v for k, v in state.items() if k == "patch_embed.proj.weight" and v.dim() == 4
            }
            state = timm.models.vision_transformer.checkpoint_filter_fn(state, model) | patches
    heads = getattr(model, "pretrained_cfg", {}).get("classifier") or "head"
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    given, wanted = (
        {key: value for key, value in weights.items() if not key.startswith(prefixes)}
        for weights in (state, model.state_dict())
    )
    _check_fit(files[0], given, wanted)
    model.load_state_dict(given, strict=False)


def _check_fit(file: Path, given: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    faults = {
        "missing": [key for key in wanted if key not in given and "num_batches" not in key],
        "unexpected": [key for key in given if key not in wanted],
        "of another shape": [
            f"{key} is {tuple(torch.as_tensor(given[key]).shape)}, not {tuple(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in given and torch.as_tensor(given[key]).shape != tensor.shape
        ],
    }
    listed = [
        f"{len(keys)} {fault} ({'; '.join(keys[:3])}{'; ...' if len(keys) > 3 else ''})"
        for fault, keys in faults.items()
        if keys
    ]
    if listed:
        raise InputError(f"the weights in {file} do not fit the model: {', '.join(listed)}")


def _with_timm_keys(state: dict[str, Tensor]) -> dict[str, Tensor]:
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
