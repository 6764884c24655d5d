"""timm models, with weights from timm, a local file, or a checkpoint in the transformers layout."""

import contextlib
import difflib
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import timm
import torch
from timm.models import vision_transformer
from torch import Tensor, nn

from cltrain.config.options import Config
from cltrain.data.transform import ImageFormat
from cltrain.errors import InputError
from cltrain.models import transformers_layout

_UNREADABLE = (
    OSError,
    ValueError,
    RuntimeError,
    EOFError,
    pickle.UnpicklingError,
    safetensors.SafetensorError,
)


def check_name(name: str, built_in: list[str]) -> None:
    """Refuses a name that is no timm model, hub name or folder, and suggests the nearest."""
    if timm.is_model(name) or "/" in name or Path(name).exists():
        return
    close = difflib.get_close_matches(name.lower(), [*built_in, *timm.list_models()], n=1)
    raise InputError(
        f"unknown model {name!r}.{f' Did you mean {close[0]!r}?' if close else ''} The choices are "
        f"{', '.join(built_in)}, a timm name, a hub name such as facebook/dinov2-small, "
        "or a folder."
    )


def input_side(name: str) -> int:
    """The side of the images that the model was trained on, which `build` also finds."""
    with _reading(name):
        if timm.is_model(name) and "/" not in name:
            known = timm.models.get_pretrained_cfg(name)
            return 224 if known is None else int(known.input_size[-1])
        described = _json(name, "config.json")
        if "architecture" in described:
            return int(described.get("pretrained_cfg", described).get("input_size", [224])[-1])
        preprocessor = _find(name, "preprocessor_config.json")
        settings = json.loads(preprocessor.read_bytes()) if preprocessor else {}
        return transformers_layout.image_format({"model_type": None} | described, settings).size


def build(config: Config, classes: int) -> tuple[nn.Module, ImageFormat]:
    """The model with a new head, set up for --image-size, and the images that it expects."""
    model: Any
    name, published = config.model, config.weights == "pretrained"
    file = None if config.weights in ("pretrained", "random") else Path(config.weights).expanduser()
    with _reading(name):
        # timm would take "someone/resnet50" for its own resnet50.
        described = None if timm.is_model(name) and "/" not in name else _json(name, "config.json")
        if described is None or "architecture" in described:
            folder = Path(name).expanduser()
            source = f"local-dir:{folder}" if folder.is_dir() else f"hf-hub:{name}"
            model = timm.create_model(source if described else name, published, num_classes=classes)
            data = timm.data.resolve_model_data_config(model)
            images = ImageFormat(data["input_size"][-1], data["mean"], data["std"])
        else:
            model = transformers_layout.build(described, classes)
            preprocessor = _find(name, "preprocessor_config.json")
            images = transformers_layout.image_format(
                described, json.loads(preprocessor.read_bytes()) if preprocessor else {}
            )
            if published:
                file = _find(name, "model.safetensors") or _file(name, "pytorch_model.bin")
    size = config.image_size or images.size
    if hasattr(model, "set_input_size") and hasattr(model, "blocks"):
        patch = model.patch_embed.patch_size[0]
        size = patch * max(1, round(size / patch))
    if hasattr(model, "set_input_size"):
        model.set_input_size((size, size))  # resamples the position embedding, with antialiasing
    if file is not None:  # only now, so that its position embedding is resampled at most once
        _load_weights(model, file)
    return model, images._replace(size=size)


@contextlib.contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _UNREADABLE as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"{source} could not be loaded ({cause}). Without a network, give --model a folder, "
            "or a timm name and --weights FILE"
        ) from error


def _find(source: str, name: str) -> Path | None:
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
        return Path(huggingface_hub.hf_hub_download(source, name))
    except huggingface_hub.errors.EntryNotFoundError:
        return None


def _file(source: str, name: str) -> Path:
    if (path := _find(source, name)) is None:
        raise FileNotFoundError(f"its {name} is missing, or the hub cannot be reached")
    return path


def _json(source: str, name: str) -> dict[str, Any]:
    contents = json.loads(_file(source, name).read_bytes())
    if not isinstance(contents, dict):
        raise ValueError(f"its {name} holds no settings")
    return contents


def _load_weights(model: Any, file: Path) -> None:
    if not file.is_file():
        raise InputError(f"--weights must be pretrained, random or a file, and {file} is no file")
    with _reading(file):
        try:
            state = transformers_layout.renamed(timm.models.load_state_dict(str(file)))
        except (AttributeError, TypeError) as error:
            raise ValueError("it holds no state dict") from error
    if isinstance(model, vision_transformer.VisionTransformer):
        # Brings other layouts and sizes to the model's. What it cannot convert is named below.
        with contextlib.suppress(RuntimeError, ValueError, KeyError, AssertionError):
            # Patches of another size make another network, though timm would resample them.
            patches = {
                k: v for k, v in state.items() if k == "patch_embed.proj.weight" and v.dim() == 4
            }
            state = vision_transformer.checkpoint_filter_fn(state, model) | patches
    heads = getattr(model, "pretrained_cfg", {}).get("classifier") or "head"
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    given, wanted = (
        {key: value for key, value in weights.items() if not key.startswith(prefixes)}
        for weights in (state, model.state_dict())
    )
    _check_fit(file, given, wanted)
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
