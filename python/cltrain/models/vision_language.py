"""Reading SigLIP and CLIP from the hub or a folder, through transformers."""

import contextlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cltrain.data.augment import ImageFormat
from cltrain.errors import InputError
from cltrain.models import pretrained
from cltrain.models.pretrained import Description
from cltrain.models.towers import ImageTower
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


def has_text_tower(described: Description | None) -> bool:
    """Whether a description is of SigLIP or CLIP in transformers' layout, and not in timm's."""
    config = (described and described["config"]) or {}
    return config.get("model_type") in _PREPROCESSORS and "architecture" not in config


def completed(name: str, described: Description) -> Description:
    """The description, with the images of the vision tower and of its own processor."""
    config, revision = described["config"] or {}, described["revision"]
    with pretrained._reading(name):
        # transformers 5 saves a whole processor's settings in one file.
        files = "processor_config.json", pretrained._PREPROCESSOR
        whole, alone = (_settings(name, file, revision) for file in files)
    if config["model_type"] == "siglip":  # It reads neither, and their defaults give a warning.
        unused = {"bos_token_id": None, "eos_token_id": None}
        config = config | {"text_config": (config.get("text_config") or {}) | unused}
    own = _PREPROCESSORS[config["model_type"]] | whole.get("image_processor", alone)
    found = pretrained._of_transformers(config.get("vision_config") or {}, own)
    return found | {"config": config, "revision": revision}


def build(
    config: ModelOptions, classes: int, described: Description, *, loads_weights: bool
) -> tuple[ImageTower, ImageFormat]:
    """As `pretrained.build`. Without `loads_weights`, a checkpoint will give all that it needs."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("SigLIP and CLIP need transformers: pip install 'clkernels[transformers]'")
    from transformers import AutoConfig, AutoModel, initialization  # It takes seconds to load.

    name, revision, settings = config.model, described["revision"], described["config"] or {}
    is_random = loads_weights and config.weights == "random"
    with pretrained._reading(name):
        with contextlib.nullcontext() if is_random else initialization.no_init_weights():
            whole = AutoModel.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
        tokenizer = _tokenizer(name, revision) if loads_weights else {}
        if loads_weights and config.weights == "pretrained":
            _load_weights(whole, pretrained._weight_files(name, revision))
        elif loads_weights and not is_random:
            _load_weights(whole, [Path(config.weights).expanduser()])
    tower = ImageTower(whole, classes)
    tower.texts.tokenizer = tokenizer
    if not loads_weights:  # The tower is called before it is loaded, and must give no NaN.
        for param in tower.parameters():
            nn.init.zeros_(param)
    images, patch = ImageFormat(*described["images"]), whole.config.vision_config.patch_size
    if config.image_size not in (None, images.size):
        images = images._replace(size=patch * max(1, round(config.image_size / patch)))
    return tower, images


def _settings(name: str, file: str, revision: str | None) -> dict[str, Any]:
    found = pretrained._find(name, file, revision)
    return pretrained._json(found) if found else {}


def _tokenizer(name: str, revision: str | None) -> dict[str, Any]:
    if (file := pretrained._find(name, "tokenizer.json", revision)) is None:
        raise InputError(
            f"{name} has no tokenizer.json, which its text tower needs: copy that file and "
            "tokenizer_config.json from the published model into its folder"
        )
    config = pretrained._json(pretrained._file(name, "tokenizer_config.json", revision))
    return {"file": file.read_text("utf-8"), "config": config}


def _load_weights(whole: nn.Module, files: list[Path]) -> None:
    state = {
        key: value.float()
        for file in files
        for key, value in pretrained._state_in(file).items()
        if not key.endswith("position_ids")  # Older checkpoints hold these constants.
    }
    pretrained._check_fit(files[0], state, whole.state_dict())
    whole.load_state_dict(state, assign=True)
