"""Bringing what any release has stored into today's shape. No other file knows of older shapes.

An option that a stored run lacks is one that came later. It gets the value with which today's code
does what the run did. For an option of the run that is its default. An option of a method, a
plug-in or another part needs a line in `LATER_OPTIONS`, since a report cannot ask the class.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from cltrain.options.run import Config

LATER_OPTIONS: dict[str, Any] = {
    "fp32_scoring": True,
    "method.adapter": None,
    "method.backbone_rate": None,
    "method.backbone_variance": None,
    "method.bf16_products": False,
    "method.distill_grows": False,
    "method.distill_old_only": False,
    "method.end_at_means": False,
    "method.freeze_old_rows": False,
    "method.fresh_rows": False,
    "method.from_start": False,
    "method.only_shrinks": False,
    "method.projector": 0,
    "method.random_memory": False,
    "method.rank": None,
    "method.resnet_recipe": False,
    "method.stable": False,
    "method.warm_start": False,
    "natural.bf16_products": False,
    "natural.rank": None,
    "refresh.bf16_products": False,
    "refresh.rank": None,
}
"""For each option that came after its part, the value that runs had until then.

A new option of the run itself also goes here, if its default changes what a run does.
"""


def options(stored: Mapping[str, Any], today: Iterable[str] = ()) -> dict[str, Any]:
    """A run's options under dotted keys, with all of the run's own, and those named in `today`."""
    own = json.loads(json.dumps(vars(Config())))
    later = {key: LATER_OPTIONS[key] for key in (*own, *today) if key in LATER_OPTIONS}
    return own | later | dict(stored)


def results(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `results.json`. What the run did not measure is None."""
    unmeasured = "class_names", "confusion", "test_samples", "train_samples", "metrics"
    contents: dict[str, Any] = {**dict.fromkeys(unmeasured), "checksums": {}, "terms": [], **stored}
    if isinstance(contents.get("config"), dict):
        contents["config"] = options(contents["config"])
    return contents


def request(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """A sweep's `request.json`. Weights and code that it did not note count as unchanged."""
    return {key: wanted[key] for key in ("weight_files", "code")} | dict(stored)


def note(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `sweep-note.json`."""
    return {"published": []} | stored


def checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a checkpoint, whose parts are changed in place."""
    kept, record = stored["options"], stored["record"]
    kept |= {key: options(kept[key]) for key in ("asked", "resolved")}
    kept.setdefault("files", {})
    for stage in stored["stages"]:
        stage["options"].setdefault("label_column", None)
        stage["options"].setdefault("text_column", None)
        stage.setdefault("form", {"revision": 1})
        stage.setdefault("joins_copies", False)
        stage.setdefault("renamed", {})
    if not record.get("class_names"):  # Past the last class, the tasks' names only repeat.
        sizes, _ = stored["learner"]["plans"][-1]
        record["class_names"] = [name for task in record["classes"] for name in task][: sum(sizes)]
    record.setdefault("top5", [None] * len(record["accuracy"]["class_il"]))
    if curve := record.get("anytime"):
        curve.setdefault("by_task", [None] * len(curve["samples"]))
    descent = stored["learner"]["descent"]
    if "owned" not in descent:  # The method's own state has all its modules.
        nothing: dict[str, Any] = {key: {} for key in ("modules", "trains", "figures")}
        descent |= {"owned": nothing | {"built_for": [], "teacher": None}}
        descent["added_join_backbone"] = True
    descent["owned"].setdefault("stage", 0)
    _method_state(descent["strategy"], kept["asked"])
    return {"calibration": None} | stored


def _method_state(state: dict[str, Any], asked: Mapping[str, Any]) -> None:
    """A method is told by its options and keys, so that a user's subclass of it is covered too."""
    if "method.strength" in asked and state.keys() & {"penalty", "anchors"}:  # ewc, si and mas
        state.setdefault("rates", {})
    if "method.train_first" not in asked:
        return
    if "regression" in state:  # ranpac
        state.setdefault("moments", None)
    if "classifier" in state:  # fecam
        state.setdefault("knows_vit_recipe", False)
    if "means" in state and hasattr(means := state["means"], "new_full"):  # ncm
        state.setdefault("lengths", means.new_full(means[:, :1].shape, math.nan))


def model_description(stored: Mapping[str, Any], config: Config, model: Any) -> Any:
    """The description of a checkpoint's model. Without one, the folder or the hub must give it."""
    from cltrain import models  # loads torch

    if "model_description" in stored:
        return stored["model_description"]
    if described := models.describe(config, model, may_guess=True):
        size = stored["options"]["resolved"]["image_size"]
        described["images"] = (size, *described["images"][1:])
    return described
