"""Finding runs, making sure that they can be compared, and grouping them by their options."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from cltrain.config.options import INCIDENTAL, Config
from cltrain.errors import InputError, check_known
from cltrain.output import results

MOST_GROUPS = 100
# These options change what a run learns at most by rounding, so they form no new group.
_INCIDENTAL = INCIDENTAL | {"seed", "analyze", "compile", "fused", "channels_last"}


class Run(NamedTuple):
    """One `results.json`: its path and its contents."""

    file: Path
    results: dict[str, Any]


@dataclass
class Group:
    """Runs that differ in their seed alone."""

    name: str
    by_seed: dict[int, Run]

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        """The results of each seed."""
        return [run.results for run in self.by_seed.values()]


class Comparison(NamedTuple):
    """The groups of runs that a report compares, and the runs that it leaves out and why."""

    groups: list[Group]
    """The first group is the baseline."""
    left_out: list[tuple[Path, str]]


def gather(paths: Sequence[Path], baseline: str | None) -> Comparison:
    """Finds the runs under the paths, checks that they can be compared, and groups them."""
    files = {file.resolve(): file for path in paths for file in _files(path)}
    runs = [Run(file, results.read(file)) for file in files.values()]
    finished = [run for run in runs if run.results["status"] == "finished"]
    left_out = [
        (file, str(outcome.get("error", "it has not finished")))
        for file, outcome in runs
        if outcome["status"] != "finished"
    ]
    if not finished:
        raise InputError(f"no run has finished. {left_out[0][0]}: {left_out[0][1]}")
    for run in finished[1:]:
        _check_comparable(finished[0], run)
    groups = _grouped(finished)
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"there are {len(groups)} settings, and a report takes at most {MOST_GROUPS}"
        )
    if baseline is not None:
        chosen = [
            group
            for group in groups
            if group.name == baseline
            or any(
                run.file.resolve().is_relative_to(Path(baseline).resolve())
                for run in group.by_seed.values()
            )
        ]
        if len(chosen) != 1:
            check_known("baseline", baseline, [group.name for group in groups])
        groups.sort(key=lambda group: group is not chosen[0])
    return Comparison(groups, left_out)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not (found := sorted(path.rglob("results.json"))):
        raise InputError(
            f"{path} holds no results.json" if path.is_dir() else f"{path} does not exist"
        )
    return found


def dataset_name(outcome: dict[str, Any]) -> str:
    """The name of a run's data set without its folder, which may differ between machines."""
    return PureWindowsPath(str(outcome["config"].get("dataset"))).name


def _scoring(outcome: dict[str, Any]) -> dict[str, Any]:
    """What a run's accuracies were measured on."""
    config = outcome["config"]
    return {
        "data set": re.sub(r"[-_]|\.npz$", "", dataset_name(outcome).lower()),
        "scenario": config.get("scenario", "classes"),
        "number of tasks": len(outcome["classes"]),
        "tasks' classes": outcome["classes"],
        "samples scored": outcome["scored_on"],
        "--validation": config.get("validation"),
        "--test-per-class": None if config.get("validation") else config.get("test_per_class"),
        "--train-per-class": config.get("train_per_class") if config.get("validation") else None,
    }


def _checksum(run: Run, part: str) -> str | None:
    return (run.results.get("checksums") or {}).get(part)


def _check_comparable(first: Run, other: Run) -> None:
    ours, theirs = _scoring(first.results), _scoring(other.results)
    part = "test" if first.results["scored_on"] == "test" else "train"
    # Older results of image files have no checksum of the files' contents.
    if all(_checksum(run, f"{part}_contents") for run in (first, other)):
        ours["images' contents"], theirs["images' contents"] = (
            _checksum(run, f"{part}_contents") for run in (first, other)
        )
    if all(sums := [_checksum(run, part) for run in (first, other)]):
        for scoring, checksum in zip((ours, theirs), sums, strict=True):
            del scoring["data set"]
            scoring["data sets' checksums"] = checksum
    for aspect, value in ours.items():
        if theirs[aspect] != value:
            shown = "" if isinstance(value, list) else f", {theirs[aspect]} and {value}"
            raise InputError(
                f"{other.file} cannot be compared with {first.file}: "
                f"they differ in their {aspect}{shown}"
            )


def flat_options(outcome: dict[str, Any]) -> dict[str, Any]:
    """A run's options with dotted keys. An option that is newer than the run gets its default."""
    config = json.loads(json.dumps(vars(Config()))) | outcome["config"]
    nested = {
        key.removesuffix("_options"): config.pop(key)
        for key in list(config)
        if key.endswith("_options")
    }
    nested |= nested.pop("add", {})
    for part, options in nested.items():
        config |= {f"{part}.{name}": value for name, value in options.items()}
    config["terms"] = outcome.get("terms", [])
    return {key: value for key, value in config.items() if key not in _INCIDENTAL}


def _grouped(runs: list[Run]) -> list[Group]:
    alike: dict[str, list[Run]] = {}
    # The same test set may come with other training samples, such as ones with noisy labels.
    several = len({_checksum(run, "train") for run in runs} - {None}) > 1
    for run in runs:
        data = {"training data": _checksum(run, "train")} if several else {}
        alike.setdefault(json.dumps(flat_options(run.results) | data, sort_keys=True), []).append(
            run
        )
    options = list(map(json.loads, alike))
    groups: list[Group] = []
    for name, members in zip(_names(options), alike.values(), strict=True):
        # One seed twice means that something else differs, such as a model given from Python.
        repeats = len({run.results["config"]["seed"] for run in members}) < len(members)
        by_folder: dict[str, Group] = {}
        for run in members:
            folder = run.file.parent
            folder = folder.parent if re.fullmatch(r"seed-\d+", folder.name) else folder
            label = f"{name} in {folder}" if repeats else name
            group, seed = (
                by_folder.setdefault(label, Group(label, {})),
                run.results["config"]["seed"],
            )
            if seed in group.by_seed:
                raise InputError(
                    f"{run.file} has the options and the seed of {group.by_seed[seed].file}"
                )
            group.by_seed = dict(sorted((group.by_seed | {seed: run}).items()))
        groups += by_folder.values()
    return groups


def _names(settings: list[dict[str, Any]]) -> list[str]:
    """A name for each setting: its method, and the options in which it differs from most others."""

    def is_unusual(key: str, options: dict[str, Any]) -> bool:
        family = [
            s for s in settings if s["method"] == options["method"] or not key.startswith("method.")
        ]
        values = [repr(other[key]) for other in family if key in other]
        counts = {value: values.count(value) for value in values}
        usual = [value for value, count in counts.items() if count == max(counts.values())]
        return key != "method" and usual != [repr(options[key])]

    def shown(value: Any) -> str:
        return "+".join(map(str, value)) or "none" if isinstance(value, list) else str(value)

    return [
        ", ".join(
            [
                str(options["method"]),
                *(f"{k} {shown(v)}" for k, v in options.items() if is_unusual(k, options)),
            ]
        )
        for options in settings
    ]
