"""The defaults that follow a run's data and its model. No flag of speed or memory affects them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from cltrain.options import fields
from cltrain.options.run import BUILT_IN_MODELS, Config

METHOD = "ncm"
VIT = "facebook/dinov2-small"
"""The model for photos, and for a method that works only on a pretrained ViT."""
BACKBONE_LR = 1e-5
BACKBONE_VARIANCE = 1e-8
REFRESH_TEMPERATURE = 1e-6
# The built-in sample has 28 pixels a side. At the ViT's own 224, a CPU would take hours.
_SAMPLE_SIDE = 56
OFF_IN_OLDER_RUNS = {"off in older runs": True}
"""The metadata of a method's switch that is on by default, and that a stored run may lack."""


def is_pretrained(options: Mapping[str, Any]) -> bool:
    """Whether the options name a model from timm, the hub or a folder, with its weights."""
    name = str(options.get("model", "mlp"))
    return (
        name not in BUILT_IN_MODELS
        and not is_users_model(name)
        and options.get("weights") != "random"
    )


def defaults(given: Mapping[str, Any], strategy: Any) -> dict[str, Any]:
    """The defaults that depend on the other options."""
    if _is_stored_run(given):
        switches = (
            f for f in dataclasses.fields(strategy.Options) if f.metadata == OFF_IN_OLDER_RUNS
        )
        return {f"method.{switch.name}": False for switch in switches}
    values = {"model": strategy.defaults.get("model", Config.model)} | dict(given)
    if not is_pretrained(values):
        return {}
    chosen = _protecting_weights(values, strategy) | _gentle_refresh(values, strategy)
    if hasattr(strategy.Options, "backbone_variance"):  # VCL's usual noise drowns the weights.
        chosen["method.backbone_variance"] = BACKBONE_VARIANCE
    if "model" not in given and given.get("dataset", Config.dataset) == Config.dataset:
        chosen["image_size"] = _SAMPLE_SIDE
    return chosen


def for_pretrained(given: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """The `pretrained_defaults` that apply. `parts` has the class of each group of options."""
    if _is_stored_run(given) or "lr" in given or not is_pretrained(given):
        return {}
    chosen = {
        f"{group}.{name}" if hasattr(kind.Options, name) else name: value
        for group, kind in parts.items()
        for name, value in kind.pretrained_defaults.items()
    }
    return {key: value for key, value in chosen.items() if key not in given}


def _is_stored_run(given: Mapping[str, Any]) -> bool:
    """A stored run names every option of the run, and those that its method had."""
    return vars(Config()).keys() <= given.keys() and any(k.startswith("method.") for k in given)


def _gentle_refresh(given: Mapping[str, Any], strategy: Any) -> dict[str, Any]:
    """The usual ascent and noise of refresh learning are as large as pretrained weights."""
    is_off = str(given.get("refresh")).strip().lower() == "none"
    if is_off or str(given.get("refresh.preset", "paper")).strip().lower() != "paper":
        return {}
    chosen = {"refresh.temperature": REFRESH_TEMPERATURE}
    if not (strategy.own_head or given.get("lora") or _is_frozen(given)):
        chosen["refresh.lr"] = given.get("backbone_lr") or given.get("lr") or BACKBONE_LR
    return chosen


def _is_frozen(given: Mapping[str, Any]) -> bool:
    return fields.converted(Config, {"freeze": given.get("freeze", False)})["freeze"]


def _protecting_weights(given: Mapping[str, Any], strategy: Any) -> dict[str, Any]:
    """The defaults that protect pretrained weights. A run that names its --lr gets none."""
    if "lr" in given or strategy.own_head:
        return {}
    chosen: dict[str, Any] = {}
    if hasattr(strategy.Options, "train_first") and not given.keys() & {"epochs", "steps", "lora"}:
        chosen["method.train_first"] = False
    sets_own_rate = "backbone_lr" in strategy.defaults or given.get("method.adapter")
    if not (sets_own_rate or given.get("lora") or _is_frozen(given)):
        chosen["backbone_lr"] = BACKBONE_LR
    return chosen


def is_users_model(name: str) -> bool:
    """Whether a run's model is a module that was passed from Python, or a `module:factory`."""
    return name.startswith("<") or ":" in name


Kind = Literal["photos", "vectors"]
"""The kinds of data that have defaults of their own."""

PHOTO_MODEL = VIT
# These would have no effect on a method that takes no steps and keeps no samples.
_OF_TRAINING = frozenset(
    "epochs steps lr backbone_lr lora optimizer schedule warmup milestones milestone_factor "  # noqa: SIM905
    "first_epochs first_lr first_milestones first_weight_decay momentum nesterov weight_decay "
    "clip_norm buffer_size buffer_per_class eval_every".split()
)
_SWITCHED_OFF = {"refresh": "none", "heads": Config.heads, "scenario": Config.scenario}


def asks_for_training(given: Mapping[str, Any]) -> bool:
    """Whether an option makes sense only if the network takes steps."""
    return any(
        value is not None
        and (
            key in _OF_TRAINING
            or (key == "add" and bool(value))
            or key.startswith(("refresh.", "natural."))
            or (key in _SWITCHED_OFF and str(value).lower() != _SWITCHED_OFF[key])
        )
        for key, value in given.items()
    )


def with_method(given: Mapping[str, Any]) -> dict[str, Any]:
    """Names the method for a pretrained model, unless the options ask for training."""
    of_another = any(key.startswith("method.") and key != "method.train_first" for key in given)
    chooses = is_pretrained(given) and not (asks_for_training(given) or of_another)
    return ({"method": METHOD} if chooses else {}) | dict(given)


def for_data(kind: Kind | None, given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The options that the data decides. `method` is the class of the method that was named."""
    if kind == "photos" and str(given.get("scenario")).lower() not in ("permuted", "rotated"):
        return {"model": PHOTO_MODEL}
    trains = asks_for_training(given) or str(given.get("method.train_first")).lower() == "true"
    if kind == "vectors" and hasattr(method.Options, "train_first") and not trains:
        return {"model": "identity", "method.train_first": False}
    return {}
