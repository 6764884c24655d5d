"""All that a sweep file and its flags ask for, checked before the first run."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.published import Published, PublishedLine, line_from
from cltrain.options.run import ORDER, Seed
from cltrain.options.settings import Settings, with_preset
from cltrain.options.sweep_file import Launch, Layout, SlurmOptions, TuneOptions, names_from
from cltrain.strategy.resolving import group_of, listed, resolve_for_data

MOST_RUNS = 10_000
TUNING = "tuning"
"""The folder of the tuning runs, within that of the sweep."""
_LONGEST_NAME = 120
# Scores under different values of these are of different problems, so none of them is the best.
_OF_THE_PROBLEM = {
    *("dataset", "data_dir", "preset", "validation", "train_per_class", "test_per_class", "tasks"),
    *("increment", "base_classes", "scenario", "disjoint", "blur", "shots", "imbalance"),
    *("imbalance_order", "seed", "seeds", *ORDER),
}
_SWITCHING_PARTS = {"add", "refresh", "optimizer"}

Grid = Mapping[str, Any]


@dataclass(frozen=True)
class _Seeds:
    seeds: tuple[Seed, ...]


class PlannedRun(NamedTuple):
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
        return _name_of({key: value for key, value in self.point.items() if key not in ORDER})

    def has(self, options: Grid) -> bool:
        """Whether it was given these options, maybe by its preset. A list allows several values."""
        given = with_preset(self.options)
        return all(
            key in given and _shown(given[key]) in map(_shown, values)
            for key, values in _axes_of(options, ()).items()
        )


@dataclass(frozen=True)
class Search:
    """The tuning of one setting, over all of its class orders."""

    name: str
    runs: list[PlannedRun]
    """The setting's test runs, which still lack the tuned options."""
    candidates: dict[str, dict[str, Any]]
    trials: dict[str, list[PlannedRun]]
    """Each candidate's runs on validation samples."""

    def test_runs(self, chosen: str) -> list[PlannedRun]:
        """The test runs with a candidate's options."""
        return [
            run._replace(options=options, settings=resolve_for_data(options))
            for run in self.runs
            for options in [run.options | self.candidates[chosen]]
        ]


@dataclass(frozen=True)
class Study:
    """A sweep's runs, their tuning, where they take place, and how their table looks."""

    runs: list[PlannedRun]
    searches: list[Search]
    tune: TuneOptions
    launch: Launch
    slurm: SlurmOptions
    layout: Layout
    names: dict[str, str]
    published: list[PublishedLine]

    def published_for(self, run: PlannedRun) -> tuple[Published, ...]:
        """The published figures of the run's setting."""
        return tuple(f for line in self.published if run.has(line.options) for f in line.figures)


def plan(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> Study | dict[str, Any]:
    """The study, or the options of a single run if nothing asks for a sweep."""
    stored, flags = dict(stored), dict(flags)
    # A user's plug-in may be called Table, and then these flags are its own.
    plugins = set(map(group_of, listed((stored | flags).get("add") or ())))

    def taken(prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(f"{prefix}."): source.pop(key)
            for source in (stored, flags)
            for key in list(source)
            if key.startswith(f"{prefix}.") and prefix not in plugins
        }

    where = {k: part.pop(k) for part in (stored, flags) for k in vars(Launch()) if k in part}
    launch, of_tuning = fields.build(Launch, where), taken("tune")
    tune = fields.build(TuneOptions, of_tuning, "tune.")
    slurm = fields.build(SlurmOptions, taken("slurm"), "slurm.")
    layout = fields.build(Layout, taken("table"), "table.")
    grids, names = stored.pop("tune", None), names_from(stored.pop("names", {}))
    published = list(map(line_from, stored.pop("published", ())))
    if of_tuning and grids is None:
        raise InputError(f"tune.{next(iter(of_tuning))} has no effect without a tune grid")
    if grids is not None or launch.launcher == "slurm" or names or published or layout != Layout():
        stored.setdefault("sweep", [{}])
    runs = plan_runs(stored, flags)
    if isinstance(runs, dict):
        if (launch.jobs or 1) > 1:
            raise InputError("--jobs has no effect on one run: give --seeds, or a sweep")
        return runs
    layout.columns_among({key for run in runs for key in run.settings.flat()})
    searches = [] if grids is None else _plan_tuning(runs, grids, tune, flags)
    for line in published:
        # A flag may have left out the very setting that a line is for.
        if not (flags.keys() & {*line.options, "preset"} or any(r.has(line.options) for r in runs)):
            raise InputError(f"published has a line for {_name_of(line.options)}, but no setting")
    return Study(runs, searches, tune, launch, slurm, layout, names, published)


def plan_runs(
    stored: Mapping[str, Any], flags: Mapping[str, Any]
) -> list[PlannedRun] | dict[str, Any]:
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
    axes = [_axes_of(grid, flags) for grid in grids or [{}]]
    count = len(seeds) * sum(math.prod(map(len, axis.values())) for axis in axes)
    if count > MOST_RUNS:
        raise InputError(f"the sweep has {count} runs, and the limit is {MOST_RUNS}")
    points: dict[str, tuple[str, dict[str, Any]]] = {}
    for axis in axes:
        for values in itertools.product(*axis.values()):
            point = dict(zip(axis, values, strict=True))
            name = _name_of(point)
            try:
                points.setdefault(repr(resolve_for_data(options | point)), (name, point))
            except InputError as error:
                raise InputError(f"at {name}: {error}" if name else str(error)) from error
    folders = _folder_names([name for name, _ in points.values()])
    return [
        PlannedRun(name, Path(folder, f"seed-{seed}"), given, resolve_for_data(given), point)
        for seed in dict.fromkeys(seeds)
        for folder, (name, point) in zip(folders, points.values(), strict=True)
        for given in [options | point | {"seed": seed}]
    ]


def _axes_of(grid: Mapping[str, Any], flags: Collection[str]) -> dict[str, list[Any]]:
    """The values of each of a grid's options that no flag has fixed."""
    axes = {key: given if isinstance(given, list) else [given] for key, given in grid.items()}
    for key, values in axes.items():
        if key in ("seed", "seeds"):
            raise InputError("a sweep's seeds go beside it, as `seeds: [0, 1, 2]`")
        if not values:
            raise InputError(f"the sweep has no values for {key}")
    return {key: values for key, values in axes.items() if key not in flags}


def _name_of(point: Mapping[str, Any]) -> str:
    """A point's options as text, as in lr=0.1,buffer_size=200."""
    return ",".join(f"{key}={_shown(value)}" for key, value in point.items())


def _shown(value: Any) -> str:
    """A value in a point's name. Switches and decimals have one spelling, as in True and 0.001."""
    if isinstance(value, list):
        return "+".join(map(_shown, value))
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, str(value), (True, False))
    return str(yaml.safe_load(str(value)) if tag.endswith((":float", ":bool")) else value)


def _folder_names(names: list[str]) -> list[str]:
    """A folder name for each point, valid on any file system and distinct if case is ignored."""
    folders: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
        numbered = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        folder = next(candidate for candidate in numbered if candidate.lower() not in folders)
        folders[folder.lower()] = folder
    return list(folders.values())


def _plan_tuning(
    runs: Sequence[PlannedRun],
    grids: Sequence[Grid],
    options: TuneOptions,
    flags: Mapping[str, Any],
) -> list[Search]:
    """A search for each setting that the grids have candidates for. A flag wins over a grid."""
    _check_tuning(runs, grids, options)
    settings: dict[str, list[PlannedRun]] = {}
    for run in runs:
        settings.setdefault(run.setting, []).append(run)
    searches, count = [], len(runs)
    used: set[tuple[int, str]] = set()
    for name, members in settings.items():
        axes = [_tuned_axes(grid, members[0], flags) for grid in grids]
        used |= {(number, key) for number, axis in enumerate(axes) for key in axis}
        orders = list({run.folder.parent: run for run in members}.values())
        size = sum(math.prod(map(len, axis.values())) for axis in axes if axis)
        if (count := count + size * len(orders) * len(options.seeds)) > MOST_RUNS:
            raise InputError(f"with its tuning, the sweep has over {MOST_RUNS} runs")
        candidates = {
            _name_of(point): point
            for axis in filter(None, axes)
            for values in itertools.product(*axis.values())
            for point in [dict(zip(axis, values, strict=True))]
        }
        if candidates:
            trials = _trials(orders, candidates, options)
            searches.append(Search(name or members[0].method, members, candidates, trials))
    # A flag may have left out the very settings that a grid is for.
    if not flags.keys() & {"method", "preset", *_SWITCHING_PARTS}:
        swept = {key for run in runs for key in run.point}
        for number, grid in enumerate(grids):
            for key in grid.keys() - {"method", *_SWITCHING_PARTS & swept, *flags}:
                if (number, key) not in used:
                    raise InputError(f"tune has {key}, but no setting that it is for takes that")
    return searches


def _check_tuning(runs: Sequence[PlannedRun], grids: Sequence[Grid], options: TuneOptions) -> None:
    for key in (key for grid in grids for key in grid):
        if key in _OF_THE_PROBLEM:
            hint = f": give tune.{key} beside tune" if key in ("validation", "seeds") else ""
            raise InputError(f"{key} cannot be tuned, since it changes what is scored{hint}")
    scores_all = all(run.settings.config.scored_tasks.are_all for run in runs)
    if options.metric == "average-incremental" and not scores_all:
        raise InputError("tune.metric average-incremental needs --score-after all")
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
            "a tuned sweep ends on the test set: give tune.validation, not --validation"
        )


def _tuned_axes(grid: Grid, run: PlannedRun, flags: Collection[str]) -> dict[str, list[Any]]:
    """The part of a grid that is for the run.

    The key `method` names the methods that it is for. So does a swept part, such as `refresh`.
    """
    axes = _axes_of(grid, {key for key in flags if key != "method"})
    methods = [str(name).strip().lower() for name in axes.pop("method", [run.method])]
    if not {run.method.lower(), str(run.options.get("method")).lower()} & set(methods):
        return {}
    if not run.has({key: axes.pop(key) for key in _SWITCHING_PARTS & axes.keys() & {*run.point}}):
        return {}
    if both := axes.keys() & run.point.keys():
        raise InputError(f"{min(both)} is both swept and tuned")
    if axes.keys() & _SWITCHING_PARTS:
        return axes
    known = run.settings.flat()
    return {key: values for key, values in axes.items() if "." not in key or key in known}


def _trials(
    orders: Sequence[PlannedRun], candidates: Mapping[str, dict[str, Any]], options: TuneOptions
) -> dict[str, list[PlannedRun]]:
    trials: dict[str, list[PlannedRun]] = {name: [] for name in candidates}
    for name, folder in zip(candidates, _folder_names(list(candidates)), strict=True):
        for run, seed in itertools.product(orders, dict.fromkeys(options.seeds)):
            point = run.point | candidates[name]
            given = run.options | point | {"seed": seed, "validation": options.validation}
            try:
                settings = resolve_for_data(given)
            except InputError as error:
                raise InputError(f"at {_name_of(point)}: {error}") from error
            place = Path(TUNING, run.folder.parent, folder, f"seed-{seed}")
            trials[name].append(PlannedRun(_name_of(point), place, given, settings, point))
    return trials
