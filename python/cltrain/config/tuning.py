"""From a sweep file's `tune` grids to the runs that choose each setting's options."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cltrain.config import sweep
from cltrain.config.fields import Positive, flag
from cltrain.config.options import ORDER, Seed
from cltrain.config.settings import Settings
from cltrain.config.sweep import Planned
from cltrain.errors import InputError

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


def plan(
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
        if (count := count + size * len(orders) * len(options.seeds)) > sweep.MOST_RUNS:
            raise InputError(f"with its tuning, the sweep has over {sweep.MOST_RUNS} runs")
        candidates = {
            sweep.name_of(point): point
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
    axes = sweep.axes_of(grid, {key for key in flags if key != "method"})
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
    for name, folder in zip(candidates, sweep.folder_names(list(candidates)), strict=True):
        for run, seed in itertools.product(orders, dict.fromkeys(options.seeds)):
            point = run.point | candidates[name]
            given = run.options | point | {"seed": seed, "validation": options.validation}
            try:
                settings = resolve(given)
            except InputError as error:
                raise InputError(f"at {sweep.name_of(point)}: {error}") from error
            place = Path(FOLDER, run.folder.parent, folder, f"seed-{seed}")
            trials[name].append(Planned(sweep.name_of(point), place, given, settings, point))
    return trials
