"""The options of a run that goes on: those that were stored, and which of them may change."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.run import INCIDENTAL, Config
from cltrain.options.settings import Settings, differing, with_preset
from cltrain.store import upgrade
from cltrain.store.checkpoint import Checkpoint, StoredOptions
from cltrain.strategy import registry
from cltrain.strategy.resolving import group_of, listed, settings_of

_OF_NEW_TASKS = frozenset(
    "tasks class_order class_seed train_per_class test_per_class validation epochs steps lr "  # noqa: SIM905
    "schedule milestones batch_size compile increment base_classes warmup milestone_factor "
    "accumulate steps_per_batch clip_norm label_column text_column score_after".split()
)


def stored_options(asked: Settings, resolved: Settings) -> StoredOptions:
    """The options for a checkpoint: as they were asked for, and as the data and device decided."""
    terms = list(map(str, asked.terms))
    files = dict(asked.files)
    return StoredOptions(asked=asked.flat(), resolved=resolved.flat(), terms=terms, files=files)


def settings_from(
    stored: StoredOptions,
    given: Mapping[str, Any],
    terms: Sequence[Any] | None,
    *,
    new_tasks: bool = False,
) -> Settings:
    """The stored settings, with the given options that may change. Any other change is refused.

    `terms` is None for a run that only predicts.
    """
    wanted, free = with_preset(given), INCIDENTAL | _OF_NEW_TASKS if new_tasks else INCIDENTAL
    classes = _classes(wanted, stored)
    today = settings_of(stored["asked"] | classes, stored["terms"]).flat()
    asked, resolved = (upgrade.options(o, today) for o in (stored["asked"], stored["resolved"]))
    earlier = settings_of(asked | classes, stored["terms"])
    differences = []
    for key, value in wanted.items():
        if key not in free and key not in classes:
            now = _typed(key, value, earlier)
            if differing(earlier.flat(), now) and differing(resolved, now):
                was = _shown(resolved.get(next(iter(now))))
                differences.append(f"{fields.flag(key)} was {was}, and is now {_shown(value)}")
    if terms is not None and list(map(str, terms)) != stored["terms"]:
        differences.append(f"the terms were {_shown(stored['terms'])}, and are now {_shown(terms)}")
    _refuse(differences)
    if new_tasks:
        asked |= {"tasks": (1,), "class_order": (), "class_seed": None}
        asked |= {"increment": None, "base_classes": 0}
    changed = {key: value for key, value in wanted.items() if key in free}
    settings = settings_of(asked | classes | changed, stored["terms"])
    names = {"preset": asked["preset"], "method": asked["method"], "add": tuple(asked["add"])}
    config = dataclasses.replace(settings.config, **names)
    return dataclasses.replace(settings, config=config, terms=terms or ())


def with_model(settings: Settings, stored: Checkpoint, model: nn.Module | None) -> Settings:
    """The settings, with all that is needed to build the stored model again."""
    config = settings.config
    if config.model.startswith("<") and model is None:
        raise InputError(
            f"the run's model came from Python: pass a new {config.model[1:-1]} as model="
        )
    if model is None and not Path(config.model).expanduser().is_dir():
        config = dataclasses.replace(config, model=stored["model_source"])
    described = upgrade.model_description(stored, config, model)
    return dataclasses.replace(settings, config=config, described=described)


def _refuse(differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"the run has other options: {'; '.join(differences)}. Give them as they were, or "
            "start anew with another --out"
        )


def _classes(wanted: Mapping[str, Any], stored: StoredOptions) -> dict[str, Any]:
    """The method and the plug-ins: as they were given again, or else where they were found.

    A user's class counts as the same if its name is, since its file may have moved.
    """

    def located(name: str) -> str:
        file = stored["files"].get(name)
        return f"{file}:{name.partition(':')[2]}" if file and Path(file).is_file() else name

    asked, differences = stored["asked"], []
    classes = {"method": located(asked["method"]), "add": list(map(located, asked["add"]))}
    for key, role in (("method", registry.METHOD), ("add", registry.PLUGIN)):
        if key in wanted:
            now, before = ([o[key]] if key == "method" else listed(o[key]) for o in (wanted, asked))
            names = [registry.find(given, role)[0] for given in now]
            if list(map(registry.class_name, names)) != list(map(registry.class_name, before)):
                differences.append(f"--{key} was {_shown(before)}, and is now {_shown(names)}")
            classes[key] = wanted[key]
    _refuse(differences)
    return classes


def _typed(key: str, value: Any, earlier: Settings) -> dict[str, Any]:
    """One given option, with the key and the type under which the run would store it."""
    group, dot, name = key.rpartition(".")
    key = group_of(group) + dot + name
    if group and key not in earlier.flat():
        return {key: value}
    owner = type(earlier.groups()[group_of(group)]) if group else Config
    return {key: fields.converted(owner, {name: value}, group + dot)[name]}


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return "not set" if value is None else str(value)
