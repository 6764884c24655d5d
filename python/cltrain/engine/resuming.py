"""The options of a run that goes on: those that were stored, and which of them may change."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cltrain.config import fields
from cltrain.config.settings import Config, Settings, options_of, resolve, with_preset
from cltrain.errors import InputError

INCIDENTAL = frozenset(
    "device data_dir dataset preset stream workers eval_batch_size graph checkpoint_every "  # noqa: SIM905
    "tensorboard tf32 cudnn_benchmark deterministic".split()
)
"""They change what a run learns at most by rounding. The data is compared by its checksums."""
_OF_NEW_TASKS = frozenset(
    "tasks class_order class_seed train_per_class test_per_class validation epochs steps lr "  # noqa: SIM905
    "schedule milestones batch_size compile".split()
)


def stored_options(asked: Settings, resolved: Settings) -> dict[str, Any]:
    terms = list(map(str, asked.terms))
    return {"asked": asked.flat(), "resolved": resolved.flat(), "terms": terms}


def settings_from(
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    terms: Sequence[Any] | None,
    *,
    new_tasks: bool = False,
) -> Settings:
    """What is not given is as it was. `terms` is None for a run that only predicts."""
    defaults = vars(Config())  # of options that came after the checkpoint
    asked, resolved = (defaults | stored[key] for key in ("asked", "resolved"))
    free = INCIDENTAL | _OF_NEW_TASKS if new_tasks else INCIDENTAL
    wanted = with_preset(given)
    differences = [
        f"{fields.flag(key)} was {_shown(resolved.get(key))}, and is now {_shown(value)}"
        for key, value in wanted.items()
        if key not in free and not _is_among(key, value, asked, resolved)
    ]
    if terms is not None and list(map(str, terms)) != stored["terms"]:
        differences.append(f"the terms were {_shown(stored['terms'])}, and are now {_shown(terms)}")
    if differences:
        raise InputError(
            f"the run has other options: {'; '.join(differences)}. Give them as they were, or "
            "start anew with another --out"
        )
    if new_tasks:
        asked |= {"tasks": (1,), "class_order": (), "class_seed": None}
    options = asked | {key: value for key, value in wanted.items() if key in free}
    settings = resolve(options | {"preset": None}, stored["terms"])
    config = dataclasses.replace(settings.config, preset=asked["preset"])
    return dataclasses.replace(settings, config=config, terms=terms or ())


def _is_among(key: str, value: Any, *stored: Mapping[str, Any]) -> bool:
    part, _, name = key.rpartition(".")
    if part and key not in stored[0]:
        return False
    owner = options_of(part, stored[0]["method"])
    value = getattr(fields.build(owner, {name: value}, key.removesuffix(name)), name)
    return any((value.strip().lower() if key == "method" else value) == own[key] for own in stored)


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return "not set" if value is None else str(value)
