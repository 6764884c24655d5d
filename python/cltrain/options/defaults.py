"""The defaults that follow a run's data and its model. No flag of speed or memory affects them."""

from collections.abc import Mapping
from typing import Any, Literal

from cltrain.options import fields
from cltrain.options.presets import PRESETS
from cltrain.options.run import BUILT_IN_MODELS, Config

METHOD = "ncm"
TEXT_METHOD, TEXT_MODEL = "ranpac", "sentence-transformers/all-MiniLM-L6-v2"
VIT = PHOTO_MODEL = "facebook/dinov2-small"
"""The model for photos, and for a method that works only on a pretrained ViT."""
BACKBONE_LR = 1e-5
BACKBONE_VARIANCE = 1e-8
REFRESH_TEMPERATURE = 1e-6
# The built-in sample has 28 pixels a side. At the ViT's own 224, a CPU would take hours.
_SAMPLE_SIDE = 56
# The learning rates of the head on a pretrained text encoder, and of adapters or random weights.
_ADAM_ON_TEXTS, _SGD_ON_TEXTS = (0.03, 1e-3), (5.0, Config.lr)

Kind = Literal["photos", "vectors", "texts"]
"""The kinds of data that have defaults of their own."""

# These would have no effect on a method that takes no steps and keeps no samples.
_OF_TRAINING = frozenset(
    "epochs steps lr backbone_lr lora optimizer schedule warmup milestones milestone_factor "  # noqa: SIM905
    "first_epochs first_lr first_milestones first_weight_decay momentum nesterov weight_decay "
    "clip_norm buffer_size buffer_per_class eval_every prequential steps_per_batch "
    "replay_old_only".split()
)
_SWITCHED_OFF = {"refresh": "none", "heads": Config.heads, "scenario": Config.scenario}


def is_users_model(name: str) -> bool:
    """Whether a run's model is a module that was passed from Python, or a `module:factory`."""
    return name.startswith("<") or ":" in name


def is_pretrained(options: Mapping[str, Any]) -> bool:
    """Whether the options name a model from timm, the hub or a folder, with its weights."""
    name = str(options.get("model", "mlp"))
    return (
        name not in BUILT_IN_MODELS
        and not is_users_model(name)
        and options.get("weights") != "random"
    )


def of_classes(given: Mapping[str, Any], classes: Mapping[str, Any]) -> dict[str, Any]:
    """The `pretrained_defaults` of the method and the plug-ins, by the word before their flags."""
    if not is_pretrained(given) or given.get("preset") or "backbone_lr" in given:
        return {}
    return {
        f"{group}.{name}" if hasattr(kind.Options, name) else name: value
        for group, kind in classes.items()
        for name, value in kind.pretrained_defaults.items()
    }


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


def with_method(given: Mapping[str, Any], method: str = METHOD) -> dict[str, Any]:
    """Names the method for a pretrained model, unless the options ask for training."""
    of_another = any(key.startswith("method.") and key != "method.train_first" for key in given)
    chooses = is_pretrained(given) and not (asks_for_training(given) or of_another)
    return ({"method": method} if chooses else {}) | dict(given)


def for_data(kind: Kind | None, given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The options that the data decides. `method` is the class of the method that was named."""
    if kind == "photos" and str(given.get("scenario")).lower() not in ("permuted", "rotated"):
        return {"model": method.defaults.get("model", PHOTO_MODEL)}
    trains = asks_for_training(given) or str(given.get("method.train_first")).lower() == "true"
    if kind == "vectors" and hasattr(method.Options, "train_first") and not trains:
        return {"model": "identity", "method.train_first": False}
    return {}


def for_texts(given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The given options, with the defaults for texts. `method` is as for `for_data`."""
    values = with_method({"model": TEXT_MODEL} | dict(given), TEXT_METHOD)
    is_frozen = hasattr(method.Options, "train_first") and not asks_for_training(given)
    is_frozen |= "method" in values.keys() - given.keys()
    if is_frozen or given.get("preset") or "backbone_lr" in method.defaults:
        return values
    # The usual steps hardly move a head on vectors of length 1.
    usual = method.defaults.get("optimizer", "sgd" if "momentum" in given else "adam")
    is_adam = "adam" in _value({"optimizer": usual} | values, "optimizer")
    head_lr, lr = _ADAM_ON_TEXTS if is_adam else _SGD_ON_TEXTS
    chosen = {"optimizer": usual, "lr": head_lr if is_pretrained(values) else lr}
    if given.get("lora") and "lr" not in given:
        chosen["backbone_lr"] = lr
    return chosen | values


def for_model(given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The given options, with the defaults that keep pretrained weights from harm."""
    values = {"model": method.defaults.get("model", Config.model)} | dict(given)
    if not is_pretrained(values):
        return dict(given)
    chosen = {} if method.own_head else _protecting_weights(values, method)
    if hasattr(method.Options, "backbone_variance"):  # VCL's usual noise drowns the weights.
        chosen["method.backbone_variance"] = BACKBONE_VARIANCE
    if "model" not in given and given.get("dataset", Config.dataset) == Config.dataset:
        chosen["image_size"] = _SAMPLE_SIDE
    options = _gentle_refresh(chosen | values, method) | chosen | dict(given)
    if _value(values, "backbone_lr") == _value(values, "lr") and "lr" in given:
        options["backbone_lr"] = None  # One rate for all weights also suits a model with any head.
    return options


def _protecting_weights(given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    if is_pretrained(PRESETS.get(str(given.get("preset")), {})):
        return {}  # The published recipe is one for pretrained weights.
    chosen: dict[str, Any] = {}
    asks_for_steps = given.keys() & {"epochs", "steps", "lora", "lr"}
    if hasattr(method.Options, "train_first") and not asks_for_steps:
        chosen["method.train_first"] = False
    has_own_rate = "backbone_lr" in method.defaults or given.get("method.adapter")
    if _trains_backbone(given) and not has_own_rate and _value(given, "lr") > BACKBONE_LR:
        chosen["backbone_lr"] = BACKBONE_LR
    return chosen


def _gentle_refresh(given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The usual ascent and noise of refresh learning are as large as pretrained weights."""
    is_off = str(given.get("refresh", "none")).strip().lower() == "none"
    if is_off or str(given.get("refresh.preset", "paper")).strip().lower() != "paper":
        return {}
    chosen = {"refresh.temperature": REFRESH_TEMPERATURE}
    if _trains_backbone(given) and not method.own_head:
        chosen["refresh.lr"] = given.get("backbone_lr") or given.get("lr") or BACKBONE_LR
    return chosen


def _trains_backbone(given: Mapping[str, Any]) -> bool:
    return not (given.get("lora") or _value(given, "freeze"))


def _value(given: Mapping[str, Any], name: str) -> Any:
    """An option of the run in its own type, since a flag's value is still text."""
    return fields.converted(Config, {name: given.get(name, getattr(Config, name))})[name]
