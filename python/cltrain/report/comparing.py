"""Finding runs, making sure that they can be compared, and grouping them by their options."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from cltrain.errors import InputError, check_known
from cltrain.options.run import INCIDENTAL, ORDER
from cltrain.options.settings import flattened
from cltrain.options.sweep_file import Layout
from cltrain.report import loop_scores
from cltrain.store import notes, results, upgrade

MOST_GROUPS = 100
# These options change what a run learns at most by rounding, so they form no new group.
_INCIDENTAL = INCIDENTAL | {"seed", "analyze", "compile", "fused", "channels_last", *ORDER}
_INCIDENTAL |= {"score_after", "forward_transfer", "prequential", "count_flops"}
_CHOOSING_PARTS = "method", "add", "refresh", "optimizer"


class StoredRun(NamedTuple):
    """One `results.json` or `scores.json`: its path and its contents."""

    file: Path
    results: dict[str, Any]
    note: notes.Note


class Repeat(NamedTuple):
    """What tells apart the runs of one setting."""

    order: str
    """The class order's seed or names, or nothing for the data set's own order."""
    seed: int

    @classmethod
    def of(cls, outcome: dict[str, Any]) -> "Repeat":
        config = outcome["config"]
        given = (config[key] for key in ORDER if config.get(key) not in (None, []))
        return cls(shown(next(given, "")), config["seed"])

    def __str__(self) -> str:
        return f"{self.seed}, class order {self.order}" if self.order else str(self.seed)


@dataclass
class Group:
    """Runs that differ in their seed and their class order alone."""

    name: str
    options: dict[str, Any]
    """Under dotted keys, and without those in which its runs may differ."""
    by_seed: dict[Repeat, StoredRun]

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        """The results of each seed."""
        return [run.results for run in self.by_seed.values()]

    @property
    def position(self) -> int:
        """Its place in the sweep file."""
        return min(run.note.position for run in self.by_seed.values())

    @property
    def choice(self) -> notes.Choice | None:
        """How its options were tuned, if they were."""
        return next(iter(self.by_seed.values())).note.choice


@dataclass
class Comparison:
    """The groups of runs on one data set and protocol, and the runs that are left out and why."""

    groups: list[Group]
    """The first group is the baseline."""
    left_out: list[tuple[Path, str]]
    name: str


def gather(paths: Sequence[Path], baseline: str | None) -> list[Comparison]:
    """Finds the runs under the paths, and groups those of each data set and protocol."""
    files = {file.resolve(): file for path in paths for file in _files(path)}
    noted = {file: notes.read(file.parent) for file in files.values()}
    # Tuning runs are reported on only if they are asked for alone.
    noted = {file: note for file, note in noted.items() if not note.is_trial} or noted
    runs = [StoredRun(file, _read(file), note) for file, note in noted.items()]
    _mark_unfinished_loops(runs)
    finished = [run for run in runs if run.results["status"] == "finished"]
    left_out = [
        (file, str(outcome.get("error", "it has not finished")))
        for file, outcome, _ in runs
        if outcome["status"] != "finished"
    ]
    if not finished:
        raise InputError(f"no run has finished. {left_out[0][0]}: {left_out[0][1]}")
    own = [run for run in finished if not loop_scores.is_of_a_loop(run.results)]
    for run in own:
        _check_alike(own[0], run, lambda r: {"samples scored": r.results["scored_on"]})
    parts = sorted(_benchmarks(own), key=lambda part: min(r.note.position for r in part))
    named = [*zip(_benchmark_names(parts), parts, strict=True), *_loops_by_tasks(finished).items()]
    comparisons = [Comparison(_grouped(part), left_out, name) for name, part in named]
    if (most := max(len(comparison.groups) for comparison in comparisons)) > MOST_GROUPS:
        raise InputError(
            f"there are {most} settings on one data set, and a report takes at most {MOST_GROUPS}"
        )
    if baseline is not None and not sum(_put_first(c.groups, baseline) for c in comparisons):
        check_known("baseline", baseline, [g.name for c in comparisons for g in c.groups])
    return comparisons


def table_options(comparisons: Sequence[Comparison]) -> tuple[Layout, dict[str, str]]:
    """The layout and the names that the runs' sweep files gave."""
    found = [run.note for c in comparisons for g in c.groups for run in g.by_seed.values()]
    layout = next((note.layout for note in found if note.layout != Layout()), Layout())
    return layout, {old: new for note in found for old, new in note.names.items()}


def _put_first(groups: list[Group], baseline: str) -> bool:
    """Whether exactly one group has that name or lies in that folder. It becomes the first."""
    chosen = [
        group
        for group in groups
        if group.name == baseline
        or any(
            run.file.resolve().is_relative_to(Path(baseline).resolve())
            for run in group.by_seed.values()
        )
    ]
    if len(chosen) == 1:
        groups.sort(key=lambda group: group is not chosen[0])
    return len(chosen) == 1


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not (found := sorted([*path.rglob("results.json"), *path.rglob(loop_scores.FILE)])):
        lack = f"holds no results.json or {loop_scores.FILE}" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {lack}")
    return found


def _read(file: Path) -> dict[str, Any]:
    return (loop_scores.read if file.name == loop_scores.FILE else results.read)(file)


def _mark_unfinished_loops(runs: list[StoredRun]) -> None:
    """A loop does not say how many tasks it has, so one that others went beyond is unfinished."""
    loops = [run.results for run in runs if loop_scores.is_of_a_loop(run.results)]
    for outcome, other in itertools.permutations(loops, 2):
        done, more = outcome["tasks"], other["tasks"]
        if len(done) < len(more) and done == more[: len(done)]:
            outcome |= {"status": "unfinished", "error": f"it has only {len(done)} of the tasks"}


def _loops_by_tasks(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    """The runs that were scored on the same sets in the same order, under a name for those."""
    parts: dict[tuple[str | None, ...], list[StoredRun]] = {}
    for run in runs:
        if loop_scores.is_of_a_loop(run.results):
            parts.setdefault(tuple(run.results["tasks"]), []).append(run)
    named = {}
    for number, (tasks, part) in enumerate(parts.items(), 1):
        name = _so_many_tasks(len(tasks))
        named[f"{name}, sequence {number}" if len(parts) > 1 else name] = part
    return named


def _so_many_tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count} tasks"


def dataset_name(outcome: dict[str, Any]) -> str:
    """The name of a run's data set without its folder, which may differ between machines."""
    return PureWindowsPath(str(outcome["config"]["dataset"])).name


def _scoring(outcome: dict[str, Any]) -> dict[str, Any]:
    """What a run's accuracies were measured on."""
    config = outcome["config"]
    return {
        "data set": re.sub(r"[-_]|\.npz$", "", dataset_name(outcome).lower()),
        "classes": sorted({name for task in outcome["classes"] for name in task}),
        "--validation": config["validation"],
        "--test-per-class": None if config["validation"] else config["test_per_class"],
        "--train-per-class": config["train_per_class"] if config["validation"] else None,
    }


def _checksum(run: StoredRun, part: str) -> str | None:
    return run.results["checksums"].get(part)


def _scored_part(run: StoredRun) -> str:
    return "test" if run.results["scored_on"] == "test" else "train"


def _protocol(run: StoredRun) -> tuple[str, str]:
    """The scenario, and the tasks' sizes. Those of a blurry stream vary with the class order."""
    scenario = run.results["config"]["scenario"]
    sizes = list(map(len, run.results["classes"]))
    tasks = _so_many_tasks(len(sizes))
    if scenario != "classes" or len(set(sizes)) == 1:
        return scenario, tasks
    repeated = ((size, len(list(same))) for size, same in itertools.groupby(sizes))
    spelled = "+".join(f"{n}x{size}" if n > 1 else str(size) for size, n in repeated)
    return scenario, f"{tasks} of {spelled}"


def _is_other_data(first: StoredRun, other: StoredRun) -> bool:
    """Only runs that name another data set, and whose checksums bear that out, are of one."""
    sums = {_checksum(run, _scored_part(run)) for run in (first, other)}
    named = {str(run.results["config"]["dataset"]) for run in (first, other)}
    return len(named) == len(sums - {None}) == 2


def _benchmarks(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """The runs by data set and protocol. Within each, all were scored on the same samples."""
    parts: list[list[StoredRun]] = []
    for run in runs:
        fitting = [
            part
            for part in parts
            if _protocol(part[0]) == _protocol(run) and not _is_other_data(part[0], run)
        ]
        named = (p for p in fitting if dataset_name(p[0].results) == dataset_name(run.results))
        if not fitting:
            parts.append([run])
        else:
            next(named, fitting[0]).append(run)
    for part in parts:
        by_order: dict[str, StoredRun] = {}
        for run in part:
            _check_comparable(part[0], run)
            same_order = by_order.setdefault(Repeat.of(run.results).order, run)
            _check_alike(same_order, run, lambda r: {"tasks' classes": r.results["classes"]})
    return parts


def _benchmark_names(parts: list[list[StoredRun]]) -> list[str]:
    """Each data set's name, with as much of its protocol as tells it from the others."""
    firsts = [part[0] for part in parts]
    names = [dataset_name(run.results) for run in firsts]
    labels = []
    for run, name in zip(firsts, names, strict=True):
        namesakes = [other for other, its in zip(firsts, names, strict=True) if its == name]
        scenario, tasks = _protocol(run)
        words = [name]
        if any(_is_other_data(run, other) for other in namesakes):
            words = [str(run.results["config"]["dataset"])]
        if scenario != "classes":
            words.append(scenario)
        if any(_protocol(other)[1] != tasks for other in namesakes):
            words.append(tasks)
        labels.append(", ".join(words))
    return labels


def _check_comparable(first: StoredRun, other: StoredRun) -> None:
    part = _scored_part(first)

    def aspects(run: StoredRun) -> dict[str, Any]:
        scoring = _scoring(run.results)
        if all(_checksum(each, f"{part}_contents") for each in (first, other)):
            scoring["images' contents"] = _checksum(run, f"{part}_contents")
        if all(_checksum(each, part) for each in (first, other)):
            del scoring["data set"]
            scoring["data sets' checksums"] = _checksum(run, part)
        return scoring

    _check_alike(first, other, aspects)


def _check_alike(
    first: StoredRun, other: StoredRun, aspects: Callable[[StoredRun], dict[str, Any]]
) -> None:
    theirs = aspects(other)
    for aspect, value in aspects(first).items():
        if theirs[aspect] != value:
            values = "" if isinstance(value, list) else f", {theirs[aspect]} and {value}"
            raise InputError(
                f"{other.file} cannot be compared with {first.file}: "
                f"they differ in their {aspect}{values}"
            )


def shown(value: Any) -> str:
    """An option's value in a name."""
    return "+".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _options(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """Each run's options, without the incidental ones. Runs of the same parts get the same keys."""
    stored = [flattened(run.results["config"]) for run in runs]
    if not loop_scores.is_of_a_loop(runs[0].results):
        parts = [repr([own[key] for key in _CHOOSING_PARTS]) for own in stored]
        keys: dict[str, dict[str, Any]] = {}
        for chosen, own in zip(parts, stored, strict=True):
            keys.setdefault(chosen, {}).update(own)
        stored = [
            upgrade.options(own, keys[chosen]) | {"terms": run.results["terms"]}
            for run, chosen, own in zip(runs, parts, stored, strict=True)
        ]
    return [{key: own[key] for key in own if key not in _INCIDENTAL} for own in stored]


def _grouped(runs: list[StoredRun]) -> list[Group]:
    alike: dict[str, tuple[dict[str, Any], list[StoredRun]]] = {}
    # The same test set may come with other training samples, such as ones with noisy labels.
    several = len({_checksum(run, "train") for run in runs} - {None}) > 1
    for run, own in zip(runs, _options(runs), strict=True):
        data = {"training data": _checksum(run, "train")} if several else {}
        alike.setdefault(json.dumps(own | data, sort_keys=True), (own, []))[1].append(run)
    groups: list[Group] = []
    names = _names(list(map(json.loads, alike)))
    for name, (options, members) in zip(names, alike.values(), strict=True):
        # One seed twice means that something else differs, such as a model given from Python.
        repeats = len({Repeat.of(run.results) for run in members}) < len(members)
        by_folder: dict[str, Group] = {}
        for run in members:
            folder = run.file.parent
            folder = folder.parent if re.fullmatch(r"seed-\d+", folder.name) else folder
            label = f"{name} in {folder}" if repeats else name
            group = by_folder.setdefault(label, Group(label, options, {}))
            seed = Repeat.of(run.results)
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

    return [
        ", ".join(
            [
                str(options["method"]),
                *(f"{k} {shown(v)}" for k, v in options.items() if is_unusual(k, options)),
            ]
        )
        for options in settings
    ]
