"""The method and the model of a run that names none. No flag of speed or memory affects them."""

from collections.abc import Mapping
from typing import Any, Literal

from cltrain.config import pretrained
from cltrain.config.options import Config

Kind = Literal["photos", "vectors"]
"""The kinds of data that have defaults of their own."""

PHOTO_MODEL = pretrained.VIT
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
    chooses = pretrained.is_pretrained(given) and not (asks_for_training(given) or of_another)
    return ({"method": pretrained.METHOD} if chooses else {}) | dict(given)


def for_data(kind: Kind | None, given: Mapping[str, Any], method: Any) -> dict[str, Any]:
    """The options that the data decides. `method` is the class of the method that was named."""
    if kind == "photos" and str(given.get("scenario")).lower() not in ("permuted", "rotated"):
        return {"model": PHOTO_MODEL}
    trains = asks_for_training(given) or str(given.get("method.train_first")).lower() == "true"
    if kind == "vectors" and hasattr(method.Options, "train_first") and not trains:
        return {"model": "identity", "method.train_first": False}
    return {}
