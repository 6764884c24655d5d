"""From a sweep file and flags to a list of runs, and to the runs that tune each setting."""

import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.fields import Positive, flag
from cltrain.options.run import ORDER, Seed
from cltrain.options.settings import Settings
from cltrain.options.text import read_text

MOST_RUNS = 10_000
_MOST_BYTES = 1 << 20
_LONGEST_NAME = 120


@dataclass(frozen=True)
class _Seeds:
    seeds: tuple[Seed, ...]


class Planned(NamedTuple):
    """One run of a sweep."""

    name: str
    """The name of its point in the sweep, which all seeds of that point share."""
    folder: Path
    """Its folder, relative to that of the sweep."""
    options: dict[str, Any]
    settings: Settings
    point: dict[str, Any]
    """The options that the sweep varies."""

    @property
    def method(self) -> str:
        return self.settings.config.method

    @property
    def setting(self) -> str:
        """The name of its point without the class order."""
        return name_of({key: value for key, value in self.point.items() if key not in ORDER})


_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    """Leaves values as text, which each option converts as it does its flag's.

    YAML's own types would make 8 of 010, 1.1 of the class 1.10, and false of the class no.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return _TEXT if tag.endswith((":int", ":float", ":bool", ":timestamp", ":value")) else tag

    def construct_scalar(self, node: Any) -> Any:
        """Joins the two escapes with which JSON writes a character such as an emoji."""
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuses a key that is given twice, where YAML would let the later one win."""
        seen = set()
        for key, value in node.value:
            if (name := _option_name(key.value)) in seen:
                raise InputError(
                    f"{key.value} is given twice, again in line {key.start_mark.line + 1}"
                )
            seen.add(name)
            if name == "class_order" and isinstance(value, yaml.SequenceNode):
                for item in value.value:  # A class may be called null.
                    item.tag = _TEXT if item.tag == _NULL and item.value else item.tag
        return super().construct_mapping(node, deep)


def _option_name(key: object) -> str:
    return str(key).strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")


def read_config(file: Path) -> dict[str, Any]:
    """The options of a YAML or JSON file, with "sweep" and "tune" as lists of grids."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"it is larger than the limit of {_MOST_BYTES} bytes")
        text = read_text(file)
        # JSON may have tabs between its values, and YAML may not.
        stream = io.StringIO(text.replace("\t", " ") if file.suffix.lower() == ".json" else text)
        stream.name = file.name  # for YAML's messages
        options = _flattened(yaml.load(stream, _Loader))
        for key in options.keys() & {"sweep", "tune"}:
            grids = options[key] if isinstance(options[key], list) else [options[key]]
            options[key] = [_flattened(grid) for grid in grids]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (yaml.YAMLError, InputError, RecursionError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}") from error
    return options


def _flattened(contents: Any) -> dict[str, Any]:
    """The options with dotted keys. A part's options may be nested, as in `results.json`."""
    if not isinstance(contents, dict):
        raise InputError("it must hold lines of the form `option: value`, as must a sweep")
    options: dict[str, Any] = {}
    for key, value in contents.items():
        name = _option_name(key)
        if name == "add_options" and isinstance(value, dict):
            options |= _flattened({f"{part}_options": inner for part, inner in value.items()})
        elif name.endswith("_options") and isinstance(value, dict):
            part = name.removesuffix("_options")
            options |= {f"{part}.{_option_name(inner)}": item for inner, item in value.items()}
        elif isinstance(value, dict) and name not in ("sweep", "tune", "names"):
            raise InputError(f"{key} takes a value: write its options as `{key}.name: value`")
        else:
            options[name] = value
    return options


def plan(
    stored: Mapping[str, Any],
    flags: Mapping[str, Any],
    resolve: Callable[[dict[str, Any]], Settings],
) -> list[Planned] | dict[str, Any]:
    """The runs of a sweep, or the options of a single run if there are no seeds and no sweep.

    A flag wins over the file, also over an option that the file sweeps.
    """
    stored = dict(stored)
    if flags.keys() & {"seed", "seeds"}:
        stored = {key: value for key, value in stored.items() if key not in ("seed", "seeds")}
    options = stored | dict(flags)
    grids, seeds = options.pop("sweep", None), options.pop("seeds", None)
    if grids is None and seeds is None:
        return options
    if seeds is not None and "seed" in options:
        raise InputError("give --seed or --seeds, not both")
    seeds = fields.build(
        _Seeds, {"seeds": options.get("seed", 0) if seeds is None else seeds}
    ).seeds
    if not seeds:
        raise InputError("--seeds needs a list such as 0,1,2")
    axes = [axes_of(grid, flags) for grid in grids or [{}]]
    count = len(seeds) * sum(math.prod(map(len, axis.values())) for axis in axes)
    if count > MOST_RUNS:
        raise InputError(f"the sweep has {count} runs, and the limit is {MOST_RUNS}")
    points: dict[str, tuple[str, dict[str, Any]]] = {}
    for axis in axes:
        for values in itertools.product(*axis.values()):
            point = dict(zip(axis, values, strict=True))
            name = name_of(point)
            try:
                points.setdefault(repr(resolve(options | point)), (name, point))
            except InputError as error:
                raise InputError(f"at {name}: {error}" if name else str(error)) from error
    folders = folder_names([name for name, _ in points.values()])
    return [
        Planned(name, Path(folder, f"seed-{seed}"), given, resolve(given), point)
        for seed in dict.fromkeys(seeds)
        for folder, (name, point) in zip(folders, points.values(), strict=True)
        for given in [options | point | {"seed": seed}]
    ]


def axes_of(grid: Mapping[str, Any], flags: Collection[str]) -> dict[str, list[Any]]:
    """The values of each of a grid's options that no flag has fixed."""
    axes = {key: given if isinstance(given, list) else [given] for key, given in grid.items()}
    for key, values in axes.items():
        if key in ("seed", "seeds"):
            raise InputError("a sweep's seeds go beside it, as `seeds: [0, 1, 2]`")
        if not values:
            raise InputError(f"the sweep has no values for {key}")
    return {key: values for key, values in axes.items() if key not in flags}


def name_of(point: Mapping[str, Any]) -> str:
    """A point's options as text, as in lr=0.1,buffer_size=200."""
    return ",".join(f"{key}={_shown(value)}" for key, value in point.items())


def _shown(value: Any) -> str:
    """A value in a point's name. Switches and decimals have one spelling, as in True and 0.001."""
    if isinstance(value, list):
        return "+".join(map(_shown, value))
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, str(value), (True, False))
    return str(yaml.safe_load(str(value)) if tag.endswith((":float", ":bool")) else value)


def folder_names(names: list[str]) -> list[str]:
    """A folder name for each point, valid on any file system and distinct if case is ignored."""
    folders: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
        numbered = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        folder = next(candidate for candidate in numbered if candidate.lower() not in folders)
        folders[folder.lower()] = folder
    return list(folders.values())


FOLDER = "tuning"
Resolve = Callable[[dict[str, Any]], Settings]
Grid = Mapping[str, Any]

# Scores under different values of these are of different problems, so none of them is the best.
_OF_THE_PROBLEM = {
    *("dataset", "data_dir", "preset", "validation", "train_per_class", "test_per_class", "tasks"),
    *("increment", "base_classes", "scenario", "disjoint", "blur", "shots", "imbalance"),
    *("imbalance_order", "seed", "seeds", *ORDER),
}
_SWITCHING_PARTS = {"add", "refresh", "optimizer"}


@dataclass(frozen=True)
class TuneOptions:
    """The `tune.*` keys."""

    validation: Positive = 0.1
    """The share of the training samples on which the candidates are scored."""
    seeds: tuple[Seed, ...] = (1000,)
    """The seeds of the tuning runs. The test runs must have others."""
    metric: Literal["class-il", "task-il", "accuracy", "average-incremental"] = "class-il"
    """The figure whose highest mean wins."""


@dataclass(frozen=True)
class Search:
    """The tuning of one setting, over all of its class orders."""

    name: str
    runs: list[Planned]
    """The setting's test runs, which still lack the tuned options."""
    candidates: dict[str, dict[str, Any]]
    trials: dict[str, list[Planned]]
    """Each candidate's runs on validation samples."""

    def test_runs(self, chosen: str, resolve: Resolve) -> list[Planned]:
        """The test runs with a candidate's options."""
        return [
            run._replace(options=options, settings=resolve(options))
            for run in self.runs
            for options in [run.options | self.candidates[chosen]]
        ]


def plan_tuning(
    runs: Sequence[Planned],
    grids: Sequence[Grid],
    options: TuneOptions,
    flags: Mapping[str, Any],
    resolve: Resolve,
) -> list[Search]:
    """A search for each setting that the grids have candidates for. A flag wins over a grid."""
    _check(runs, grids, options)
    settings: dict[str, list[Planned]] = {}
    for run in runs:
        settings.setdefault(run.setting, []).append(run)
    searches, count = [], len(runs)
    used: set[tuple[int, str]] = set()
    for name, members in settings.items():
        axes = [_axes(grid, members[0], flags) for grid in grids]
        used |= {(number, key) for number, axis in enumerate(axes) for key in axis}
        orders = list({run.folder.parent: run for run in members}.values())
        size = sum(math.prod(map(len, axis.values())) for axis in axes if axis)
        if (count := count + size * len(orders) * len(options.seeds)) > MOST_RUNS:
            raise InputError(f"with its tuning, the sweep has over {MOST_RUNS} runs")
        candidates = {
            name_of(point): point
            for axis in filter(None, axes)
            for values in itertools.product(*axis.values())
            for point in [dict(zip(axis, values, strict=True))]
        }
        if candidates:
            trials = _trials(orders, candidates, options, resolve)
            searches.append(Search(name or members[0].method, members, candidates, trials))
    # A flag may have left out the very settings that a grid is for.
    if not flags.keys() & {"method", "preset", *_SWITCHING_PARTS}:
        for number, grid in enumerate(grids):
            for key in grid.keys() - {"method", *flags}:
                if (number, key) not in used:
                    raise InputError(f"tune has {key}, but no setting that it is for takes that")
    return searches


def _check(runs: Sequence[Planned], grids: Sequence[Grid], options: TuneOptions) -> None:
    for key in (key for grid in grids for key in grid):
        if key in _OF_THE_PROBLEM:
            hint = f": give tune.{key} beside tune" if key in ("validation", "seeds") else ""
            raise InputError(f"{key} cannot be tuned, since it changes what is scored{hint}")
    if not all(grid.keys() - {"method"} for grid in grids) or not grids:
        raise InputError("tune needs options and their values, as in `lr: [0.01, 0.1]`")
    if options.validation >= 1:
        raise InputError(f"tune.validation must be below 1, not {options.validation}")
    if not options.seeds:
        raise InputError("tune.seeds needs a list such as 1000,1001")
    if shared := {run.settings.config.seed for run in runs} & set(options.seeds):
        raise InputError(f"the seed {min(shared)} both tunes and tests: give other tune.seeds")
    if any(run.settings.config.validation for run in runs):
        raise InputError(
            f"a tuned sweep ends on the test set: give tune.validation, not {flag('validation')}"
        )


def _axes(grid: Grid, run: Planned, flags: Collection[str]) -> dict[str, list[Any]]:
    """The part of a grid that is for the run. The key `method` names the methods that it is for."""
    axes = axes_of(grid, {key for key in flags if key != "method"})
    methods = [str(name).strip().lower() for name in axes.pop("method", [run.method])]
    if not {run.method.lower(), str(run.options.get("method")).lower()} & set(methods):
        return {}
    if both := axes.keys() & run.point.keys():
        raise InputError(f"{min(both)} is both swept and tuned")
    if axes.keys() & _SWITCHING_PARTS:
        return axes
    known = run.settings.flat()
    return {key: values for key, values in axes.items() if "." not in key or key in known}


def _trials(
    orders: Sequence[Planned],
    candidates: Mapping[str, dict[str, Any]],
    options: TuneOptions,
    resolve: Resolve,
) -> dict[str, list[Planned]]:
    trials: dict[str, list[Planned]] = {name: [] for name in candidates}
    for name, folder in zip(candidates, folder_names(list(candidates)), strict=True):
        for run, seed in itertools.product(orders, dict.fromkeys(options.seeds)):
            point = run.point | candidates[name]
            given = run.options | point | {"seed": seed, "validation": options.validation}
            try:
                settings = resolve(given)
            except InputError as error:
                raise InputError(f"at {name_of(point)}: {error}") from error
            place = Path(FOLDER, run.folder.parent, folder, f"seed-{seed}")
            trials[name].append(Planned(name_of(point), place, given, settings, point))
    return trials
