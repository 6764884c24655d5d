"""From the options that a user gave to a run's settings, with the classes that they name."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cltrain.errors import InputError, check_known
from cltrain.options import defaults, fields, importing, limits
from cltrain.options.run import Config, FisherOptions, NaturalOptions, RefreshOptions
from cltrain.options.scored_tasks import ScoredTasks
from cltrain.options.settings import Settings, with_preset
from cltrain.strategy import registry
from cltrain.strategy.registry import METHOD, PLUGIN

_PARTS = "", "method", "refresh", "natural"


def resolve_for_data(
    given: Mapping[str, Any], terms: Sequence[Any] = (), data: Any = None
) -> Settings:
    """As `resolve`, with a model that suits the data. `data` may come from Python."""
    from cltrain.data.read import sources  # loads torch

    plain = resolve(given, terms)
    if sources.holds_texts(plain.config, data):
        return _for_texts(given, plain, terms)
    if with_preset(given).keys() & {"model", "weights"}:
        return plain
    chosen = defaults.for_data(sources.kind_of(plain.config, data), given, plain.strategy)
    return resolve(chosen | dict(given), terms) if chosen else plain


def _for_texts(given: Mapping[str, Any], plain: Settings, terms: Sequence[Any]) -> Settings:
    if not plain.strategy.takes_texts:
        able = (name for name, kind in _built_in_methods().items() if kind.takes_texts)
        raise InputError(
            f"{plain.config.method} needs images, and the data holds texts. These methods take "
            f"texts: {', '.join(able)}"
        )
    if plain.config.changes_domain:
        raise InputError(f"--scenario {plain.config.scenario} changes images, and not texts")
    return resolve(defaults.for_texts(with_preset(given), plain.strategy), terms)


def resolve(given: Mapping[str, Any], terms: Sequence[Any] = ()) -> Settings:
    """A new run's settings: the defaults, under the method's, under a preset, under what was given.

    The options of a part are dotted keys, such as "method.alpha". "method" and "add" may hold
    classes as well as names.
    """
    values = defaults.with_method(with_preset(given))
    if "method" not in values:
        values = {"method": Config.method, "refresh": "diagonal"} | values
    if "blurry" in str(values.get("scenario")).lower():
        values.setdefault("epochs", 1)  # A stream is seen once.
    strategy = registry.find(values["method"], METHOD)[1]
    plugins = (registry.find(given, PLUGIN) for given in listed(values.get("add", ())))
    classes = {"method": strategy} | {group_of(name): kind for name, kind in plugins}
    chosen = dict(strategy.defaults) | defaults.of_classes(values, classes)
    return settings_of(chosen | defaults.for_model(values, strategy), terms)


def settings_of(values: Mapping[str, Any], terms: Sequence[Any] = ()) -> Settings:
    """Converts and checks the options, and chooses none. A stored run comes here directly."""
    name, strategy = registry.find(values["method"], METHOD)
    files, plugins = {name: importing.file_of(values["method"])}, {}
    for given in listed(values.get("add", ())):
        plugin, kind = registry.find(given, PLUGIN)
        plugins[plugin], files[plugin] = kind, importing.file_of(given)
    classes = {group_of(plugin): kind for plugin, kind in plugins.items()}
    if len(classes) < len(plugins) or classes.keys() & set(_PARTS):
        raise InputError(
            f"the plug-ins {', '.join(plugins)} need class names that tell their flags apart"
        )
    groups: dict[str, dict[str, Any]] = {
        group: {} for group in (*_PARTS, *registry.built_in(PLUGIN), *classes)
    }
    for key, value in (dict(values) | {"method": name, "add": list(plugins)}).items():
        group, _, option = key.rpartition(".")
        check_known("group of options", group_of(group), groups)
        groups[group_of(group)][option] = value

    config = fields.build(Config, groups[""])
    config = dataclasses.replace(config, replay_size=config.replay_size or config.batch_size)
    _check_run(config)
    _check_method(config, strategy, plugins, bool(terms))

    def part(group: str, options: type | None, switch: str) -> Any:
        if options is None and groups[group]:
            unused = fields.flag(f"{group}.{next(iter(groups[group]))}")
            raise InputError(f"{unused} has no effect without {switch}")
        return None if options is None else fields.build(options, groups[group], f"{group}.")

    method = part("method", strategy.Options, "")
    for group in registry.built_in(PLUGIN).keys() - classes.keys():
        part(group, None, f"--add {group}")
    added = {group: part(group, kind.Options, "") for group, kind in classes.items()}
    refresh = part(
        "refresh", None if config.refresh == "none" else RefreshOptions, "--refresh diagonal"
    )
    natural = part(
        "natural", NaturalOptions if config.optimizer == "natural" else None, "--optimizer natural"
    )
    _check_curvature("refresh", refresh, config.refresh)
    for group, options in (("method", method), ("natural", natural)):
        if isinstance(options, FisherOptions):
            _check_curvature(group, options, options.curvature)
    paths = {name: file for name, file in files.items() if file}
    return Settings(config, method, added, refresh, natural, strategy, classes, terms, files=paths)


def listed(plugins: Any) -> list[Any]:
    """The names or classes that were given as `add`."""
    if isinstance(plugins, str):
        return [
            name
            for name in re.split(r"\s*,\s*" if ".py:" in plugins else r"[\s,]+", plugins)
            if name
        ]
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]


def group_of(plugin: Any) -> str:
    """The word before the dot in a plug-in's flags: its class name, in lower case."""
    name = registry.find(plugin, PLUGIN)[0] if isinstance(plugin, type) else str(plugin)
    return re.sub(r"[-_]", "", registry.class_name(name)).lower()


def why_no_relearning(settings: Settings) -> str | None:
    """Why the run cannot learn a class in a second task, or None if it can."""
    for name, kind in ({settings.config.method: settings.strategy} | settings.plugins).items():
        if not kind.relearns_classes:
            able = (other for other, its in _built_in_methods().items() if its.relearns_classes)
            return f"{name} cannot learn a class again. These methods can: {', '.join(able)}"
    if settings.config.heads == "per-task":
        return "with --heads per-task, a class belongs to one task: run with --heads shared"
    return None


def _built_in_methods() -> dict[str, Any]:
    return {name: registry.find(name, METHOD)[1] for name in registry.built_in(METHOD)}


def _check_curvature(group: str, options: Any, curvature: str) -> None:
    if options is not None and options.rank and curvature != "kfac":
        raise InputError(f"--{group}.rank is for the curvature kfac, not {curvature}")
    if options is not None and options.bf16_products and curvature == "diagonal":
        raise InputError(f"--{group}.bf16-products is for the curvatures kfac and ekfac")


def _check_run(config: Config) -> None:
    if config.freeze and config.backbone_lr and not config.lora:
        raise InputError("--backbone-lr has no effect with --freeze")
    if not config.tasks:
        raise InputError("--tasks needs a number, or a list such as 3,2,5")
    limits.check("tasks", len(config.tasks) if config.tasks[1:] else config.tasks[0], limits.TASKS)
    if config.class_order and config.class_seed is not None:
        raise InputError("give --class-order or --class-seed, not both")
    if config.deterministic and config.cudnn_benchmark:
        raise InputError(
            "--cudnn-benchmark may choose other algorithms in each run, so it does not go with "
            "--deterministic"
        )
    if config.momentum and config.optimizer != "sgd":
        raise InputError("--momentum is an option of --optimizer sgd only")
    if config.nesterov and not config.momentum:
        raise InputError("--nesterov needs a --momentum")
    if len(config.mean) != len(config.std):
        raise InputError("--mean and --std need the same number of values")
    if config.base_classes and not config.increment:
        raise InputError("--base-classes needs an --increment")
    if config.scenario != "classes" and (config.increment or config.shots):
        raise InputError(f"--increment and --shots do not go with --scenario {config.scenario}")
    if not config.is_blurry and (config.disjoint, config.blur) != (Config.disjoint, Config.blur):
        raise InputError("--disjoint and --blur have no effect without --scenario blurry")
    if config.scenario != "classes" and config.tasks[1:]:
        raise InputError(f"under --scenario {config.scenario}, --tasks is one number")
    ScoredTasks.parse(config.score_after)
    if config.analyze_every > 1 and not config.analyze:
        raise InputError("--analyze-every has no effect without --analyze")
    if config.changes_domain and config.augment:
        raise InputError(f"--augment would mix up the tasks of --scenario {config.scenario}")


def _check_method(
    config: Config, strategy: Any, plugins: Mapping[str, Any], has_terms: bool
) -> None:
    if config.heads == "per-task" and not strategy.has_softmax:
        raise InputError(f"{config.method} trains no softmax, so it cannot have one for each task")
    if has_terms != strategy.takes_terms:
        raise InputError("the method unified, and no other, takes cltrain.run(terms=[...])")
    if config.buffer_per_class and not strategy.balances_memory:
        raise InputError(
            f"{config.method} keeps no class-balanced memory: give --buffer-size in place of "
            "--buffer-per-class"
        )
    keeps_head = strategy.own_head and not strategy.temporary_head
    if (config.weight_decay or config.first_weight_decay) and keeps_head:
        raise InputError(
            f"--weight-decay does not go with {config.method}, because it would shrink the "
            "classifier weights of earlier tasks"
        )
    if strategy.own_head and (config.lora or config.backbone_lr):
        raise InputError(
            f"{config.method} freezes the model, so it takes no --lora or --backbone-lr"
        )
    for name, kind in plugins.items():
        # A subclass of a built-in plug-in suits the same methods as its parent.
        parent = getattr(kind, "name", None)
        if parent in registry.built_in(PLUGIN) and parent not in strategy.accepts:
            hosts = (host for host, its in _built_in_methods().items() if parent in its.accepts)
            raise InputError(
                f"--add {name} does not go with {config.method}: choose a --method of "
                f"{', '.join(hosts)}"
            )
    for name, kind in ({config.method: strategy} | dict(plugins)).items():
        if config.changes_domain and (kind.has_class_state or not kind.relearns_classes):
            raise InputError(
                f"{name} needs new classes in each task, which {config.scenario} tasks lack"
            )
        if (config.eval_every or config.prequential) and kind.has_class_state:
            flag = "--eval-every" if config.eval_every else "--prequential"
            raise InputError(
                f"{name} knows a class only when its task has ended, so it takes no {flag}"
            )
