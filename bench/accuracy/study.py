"""Running an experiment over seeds, once, and summing it up."""

import argparse
import hashlib
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import scipy.stats

import cltrain

Options = dict[str, Any]
Results = dict[str, Any]


class Study:
    """Keeps each run in a folder named for its options, so an interrupted study goes on."""

    def __init__(self, description: str, parts: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("part", choices=parts)
        parser.add_argument("--dataset", required=True, help="a name or an npz file")
        parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
        self.arguments = parser.parse_args()
        self.part: str = self.arguments.part

    def run(self, options: dict[str, Any], seeds: Iterable[int]) -> list[Results]:
        return [self._one(options | {"dataset": self.arguments.dataset, "seed": s}) for s in seeds]

    def measure(
        self, experiment: Callable[[Options], Results], options: Options, seeds: Iterable[int]
    ) -> list[Results]:
        """As `run`, for an experiment that is more than one call of `cltrain.run`."""
        outcomes = []
        for seed in seeds:
            whole = options | {"dataset": self.arguments.dataset, "seed": seed}
            if not (file := self._folder(whole) / "measured.json").exists():
                text = json.dumps(experiment(whole))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
            outcomes.append(json.loads(file.read_bytes()))
        return outcomes

    def _folder(self, options: Options) -> Path:
        key = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]
        return self.arguments.runs / key

    def _one(self, options: dict[str, Any]) -> Results:
        file = self._folder(options) / "results.json"
        if file.exists() and (done := json.loads(file.read_bytes()))["status"] != "unfinished":
            return done
        try:
            return cltrain.run(**options, out=file.parent, overwrite=True)
        except cltrain.DivergedError as error:
            return error.results


def diverged(runs: Sequence[Results]) -> str:
    count = sum(run["status"] == "diverged" for run in runs)
    return f"{count} of {len(runs)} diverged" if count else ""


def mean_and_spread(runs: Sequence[Results], key: str, digits: int = 2) -> str:
    """With the standard deviation over seeds."""
    if failure := diverged(runs):
        return failure
    values = [run["summary"][key] for run in runs]
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def figures(runs: Sequence[Results], *keys: str, digits: int = 2) -> dict[str, object]:
    """The columns of a row: the number of seeds, and each key's mean and spread."""
    row: dict[str, object] = {"seeds": len(runs)}
    for key in keys or ("class_il", "task_il"):
        row[key], _, row[f"{key}_spread"] = mean_and_spread(runs, key, digits).partition(" ± ")
    return row


def paired_difference(runs: Sequence[Results], base: Sequence[Results], key: str) -> str:
    """With Student's 95% interval."""
    if failure := diverged([*runs, *base]):
        return failure
    ours, theirs = ([run["summary"][key] for run in group] for group in (runs, base))
    low, high = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    return f"{statistics.fmean(ours) - statistics.fmean(theirs):+.2f} [{low:+.2f}, {high:+.2f}]"


def print_head(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def scores(runs: Sequence[Results]) -> list[str]:
    return [mean_and_spread(runs, key) for key in ("class_il", "task_il")]
