"""The options of a run that goes on: those that were stored, and which of them may change."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.run import INCIDENTAL, Config
from cltrain.options.settings import Settings, with_preset
from cltrain.strategy import registry
from cltrain.strategy.resolving import group_of, listed, resolve

_OF_NEW_TASKS = frozenset(
    "tasks class_order class_seed train_per_class test_per_class validation epochs steps lr "  # noqa: SIM905
    "schedule milestones batch_size compile increment base_classes warmup milestone_factor "
    "accumulate clip_norm label_column".split()
)


def stored_options(asked: Settings, resolved: Settings) -> dict[str, Any]:
    """The options for a checkpoint: as they were asked for, and as the data and device decided."""
    terms = list(map(str, asked.terms))
    return {"asked": asked.flat(), "resolved": resolved.flat(), "terms": terms}


def settings_from(
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    terms: Sequence[Any] | None,
    *,
    new_tasks: bool = False,
) -> Settings:
    """The stored settings, with the given options that may change. Any other change is refused.

    `terms` is None for a run that only predicts.
    """
    defaults = vars(Config())  # of options that came after the checkpoint
    asked, resolved = (defaults | stored[key] for key in ("asked", "resolved"))
    free = INCIDENTAL | _OF_NEW_TASKS if new_tasks else INCIDENTAL
    wanted = with_preset(given)
    classes, differences = _classes_given(wanted, asked)
    _refuse(differences)
    earlier = resolve(asked | classes | {"preset": None}, stored["terms"])
    differences = [
        f"{fields.flag(key)} was {_shown(resolved.get(_as_stored(key)))}, "
        f"and is now {_shown(value)}"
        for key, value in wanted.items()
        if key not in free | {"method", "add"}
        and not _is_among(_as_stored(key), value, earlier, [earlier.flat(), resolved])
    ]
    if terms is not None and list(map(str, terms)) != stored["terms"]:
        differences.append(f"the terms were {_shown(stored['terms'])}, and are now {_shown(terms)}")
    _refuse(differences)
    if new_tasks:
        asked |= {"tasks": (1,), "class_order": (), "class_seed": None}
        asked |= {"increment": None, "base_classes": 0}
    options = asked | classes | {key: value for key, value in wanted.items() if key in free}
    settings = resolve(options | {"preset": None}, stored["terms"])
    names = {key: asked[key] for key in ("preset", "method", "add")}
    config = dataclasses.replace(settings.config, **names)
    return dataclasses.replace(settings, config=config, terms=terms or ())


def _refuse(differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"the run has other options: {'; '.join(differences)}. Give them as they were, or "
            "start anew with another --out"
        )


def _classes_given(
    wanted: Mapping[str, Any], asked: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The method and plug-ins that were given again, and a line for each that is another one.

    A user's class counts as the same if its name is, since its file may have moved.
    """
    classes, differences = {}, []
    for key, role in (("method", registry.METHOD), ("add", registry.PLUGIN)):
        if key in wanted:
            now, before = ([o[key]] if key == "method" else listed(o[key]) for o in (wanted, asked))
            names = [registry.find(given, role)[0] for given in now]
            if list(map(registry.class_name, names)) == list(map(registry.class_name, before)):
                classes[key] = wanted[key]
            else:
                differences.append(f"--{key} was {_shown(before)}, and is now {_shown(names)}")
    return classes, differences


def _as_stored(key: str) -> str:
    group, dot, name = key.rpartition(".")
    return group_of(group) + dot + name


def _is_among(key: str, value: Any, earlier: Settings, stored: list[Mapping[str, Any]]) -> bool:
    group, _, name = key.rpartition(".")
    if group and key not in stored[0]:
        return False
    owner = type(earlier.parts()[group]) if group else Config
    value = fields.converted(owner, {name: value}, key.removesuffix(name))[name]
    return any(key in options and value == options[key] for options in stored)


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return "not set" if value is None else str(value)
