"""The defaults that differ for a pretrained model. docs/accuracy.md has their measurements."""

from collections.abc import Mapping
from typing import Any

from cltrain.config.options import BUILT_IN_MODELS, INCIDENTAL

METHOD = "ncm"
BACKBONE_LR = 1e-5
# A run that names only these leaves the way of learning to us.
_OF_DATA_AND_MODEL = INCIDENTAL | {
    *("model", "weights", "image_size", "standardize", "freeze", "seed", "validation"),
    *("tasks", "class_order", "class_seed", "train_per_class", "test_per_class"),
}


def is_pretrained(options: Mapping[str, Any]) -> bool:
    """Whether the options name a model from timm, the hub or a folder, with its weights."""
    name = str(options.get("model", "mlp"))
    is_users = name.startswith("<") or ":" in name
    return name not in BUILT_IN_MODELS and not is_users and options.get("weights") != "random"


def with_default_method(given: Mapping[str, Any]) -> dict[str, Any]:
    """Names the method for a pretrained model, unless some option says how to train."""
    chooses = is_pretrained(given) and given.keys() <= _OF_DATA_AND_MODEL
    return ({"method": METHOD} if chooses else {}) | dict(given)


def defaults(given: Mapping[str, Any], strategy: Any) -> dict[str, Any]:
    """The defaults that protect pretrained weights. A run that names its --lr gets none."""
    if not is_pretrained(given) or "lr" in given or strategy.own_head:
        return {}
    chosen: dict[str, Any] = {}
    if hasattr(strategy.Options, "train_first") and not given.keys() & {"epochs", "steps", "lora"}:
        chosen["method.train_first"] = False
    if not given.keys() & {"freeze", "lora"}:
        chosen["backbone_lr"] = BACKBONE_LR
    return chosen
