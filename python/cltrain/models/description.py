"""What a model from timm, the hub or a folder says of itself. A checkpoint holds it."""

import math
from typing import Any, TypedDict

import timm

from cltrain.data.transform import ImageFormat
from cltrain.models import transformers_layout

_PIL_BILINEAR = 2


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


def of_timm(settings: dict[str, Any], config: dict[str, Any] | None) -> Description:
    """From timm's `pretrained_cfg`."""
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


def of_transformers(config: dict[str, Any], preprocessor: dict[str, Any]) -> Description:
    """From config.json and preprocessor_config.json, which is empty if the model has none."""
    size, mean, spread = transformers_layout.image_format(
        {"model_type": None} | config, preprocessor
    )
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
    usual = 3 if config.get("model_type") == "dinov2" else _PIL_BILINEAR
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
