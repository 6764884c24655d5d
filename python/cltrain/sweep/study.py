"""All that a sweep file and its flags ask for, checked before the first run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cltrain.errors import InputError
from cltrain.options import fields, sweep_file
from cltrain.options.sweep_options import Launch, Layout, SlurmOptions, names_from
from cltrain.strategy.resolving import group_of, listed
from cltrain.strategy.suiting import resolve


@dataclass(frozen=True)
class Study:
    """A sweep's runs, their tuning, where they take place, and how their table looks."""

    runs: list[sweep_file.Planned]
    searches: list[sweep_file.Search]
    tune: sweep_file.TuneOptions
    launch: Launch
    slurm: SlurmOptions
    layout: Layout
    names: dict[str, str]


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
    tune = fields.build(sweep_file.TuneOptions, of_tuning, "tune.")
    slurm = fields.build(SlurmOptions, taken("slurm"), "slurm.")
    layout = fields.build(Layout, taken("table"), "table.")
    grids, names = stored.pop("tune", None), names_from(stored.pop("names", {}))
    if of_tuning and grids is None:
        raise InputError(f"tune.{next(iter(of_tuning))} has no effect without a tune grid")
    if grids is not None or launch.launcher == "slurm" or names or layout != Layout():
        stored.setdefault("sweep", [{}])
    runs = sweep_file.plan(stored, flags, resolve)
    if isinstance(runs, dict):
        if (launch.jobs or 1) > 1:
            raise InputError("--jobs has no effect on one run: give --seeds, or a sweep")
        return runs
    layout.columns_among({key for run in runs for key in run.settings.flat()})
    searches = [] if grids is None else sweep_file.plan_tuning(runs, grids, tune, flags, resolve)
    return Study(runs, searches, tune, launch, slurm, layout, names)
