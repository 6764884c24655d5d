"""`results.json`: its summaries, reading it, and writing it."""

import json
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cltrain.errors import InputError
from cltrain.store.folder import RESULTS, write_whole

FORMAT = 1
_MOST_BYTES = 1 << 28
_KINDS = ("class_il", "task_il")
SUMMARY_KEYS = {
    "class-il": "class_il",
    "task-il": "task_il",
    "accuracy": "accuracy",
    "average-incremental": "average_incremental_accuracy",
    "forgetting": "forgetting",
}
"""For the name of a figure in a sweep file, its key in `summarize`."""
DECOMPOSITION = {
    "igg": "IGG",
    "empirical_forgetting": "Empirical forgetting",
    "cgg": "CGG",
    "expected_forgetting": "Expected forgetting",
    "cga": "CGA",
}


def metrics(results: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Forgetting, transfer and the other metrics, for each kind of accuracy."""
    from clkernels.analysis import accuracy_metrics  # loads torch

    before, untrained = (results.get(f"accuracy_{key}") or {} for key in ("before", "untrained"))
    return {
        kind: accuracy_metrics(
            results["accuracy"][kind], before=before.get(kind), untrained=untrained.get(kind)
        )
        for kind in _KINDS
    }


def summarize(
    accuracy: dict[str, list[list[float]]], test_samples: list[int]
) -> dict[str, float | None]:
    """The figures after the last task. What is undefined is None."""
    by_kind = metrics({"accuracy": accuracy})
    summary = {kind: figures["final_accuracy"] for kind, figures in by_kind.items()}
    shares = [statistics.fmean(row, test_samples[: len(row)]) for row in accuracy["class_il"]]
    return summary | {
        "forgetting": by_kind["class_il"]["forgetting"],
        "accuracy": shares[-1] if shares else None,
        "average_incremental_accuracy": statistics.fmean(shares) if shares else None,
    }


def base_and_new(
    accuracy: dict[str, list[list[float]]], test_samples: list[int]
) -> dict[str, float | None]:
    """The accuracy on the first task, that on all later ones, and their harmonic mean."""
    if len(test_samples) < 2:
        return dict.fromkeys(["base_accuracy", "new_accuracy", "harmonic_mean"])
    base, *later = accuracy["class_il"][-1]
    new = statistics.fmean(later, test_samples[1:])
    mean = float(statistics.harmonic_mean([base, new]))
    return {"base_accuracy": base, "new_accuracy": new, "harmonic_mean": mean}


def read(file: Path) -> dict[str, Any]:
    """Reads a `results.json`, and checks every key that a report or a sweep uses."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is larger than the limit of {_MOST_BYTES} bytes")
        results = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, and no JSON: {error}") from error
    if not isinstance(results, dict) or type(results.get("format")) is not int:
        raise InputError(f"{file} has no format number, so it holds no results of clkernels")
    if results["format"] > FORMAT:
        raise InputError(
            f"{file} has the newer format {results['format']}: upgrade clkernels to read it"
        )
    for key, holds in _REQUIREMENTS.items():
        try:
            valid = holds(results.get(key), results)
        except (TypeError, KeyError, AttributeError, OverflowError):
            valid = False
        if not valid:
            raise InputError(f'{file} is damaged: its "{key}" is missing or malformed')
    return results


def _are(values: Any, count: int, low: float = -math.inf, high: float = math.inf) -> bool:
    """Whether it is a list of so many finite numbers, within the bounds."""
    numbers = (type(x) in (int, float) and math.isfinite(x) and low <= x <= high for x in values)
    return isinstance(values, list) and len(values) == count and all(numbers)


def _is_accuracy(accuracy: Any, results: dict[str, Any]) -> bool:
    tasks, done = len(results["classes"]), len(accuracy["class_il"])
    rows = (_are(row, n, 0, 100) for kind in _KINDS for n, row in enumerate(accuracy[kind], 1))
    complete = done == tasks or results["status"] != "finished"
    return complete and done == len(accuracy["task_il"]) and all(rows)


def _is_one_a_task(accuracy: Any, results: dict[str, Any]) -> bool:
    done = len(results["accuracy"]["class_il"])
    return accuracy is None or all(_are(accuracy[kind], done, 0, 100) for kind in _KINDS)


def _is_analysis(analysis: Any, results: dict[str, Any]) -> bool:
    return "analysis" not in results or all(
        _are(
            [
                0 if x is None else x
                for x in [analysis[key], analysis["absolute"][key], *analysis["per_task"][key]]
            ],
            len(results["classes"]) + 1,
        )
        for key in DECOMPOSITION
    )


def _is_confusion(rows: Any, results: dict[str, Any]) -> bool:
    if rows is None or "class_names" not in results:
        return True
    last = len(results["class_names"]) - 1
    return isinstance(rows, list) and all(
        _are(row, 3, 0, 2**53) and max(row[:2]) <= last and all(type(x) is int for x in row)
        for row in rows
    )


def _is_config(config: Any, _: dict[str, Any]) -> bool:
    parts = [part for key, part in config.items() if key.endswith("_options")]
    parts += config.get("add_options", {}).values()
    named = isinstance(config["method"], str) and type(config["seed"]) is int
    named = named and isinstance(config.get("scenario", ""), str)
    return named and all(isinstance(part, dict) for part in parts)


_REQUIREMENTS: dict[str, Callable[[Any, dict[str, Any]], bool]] = {
    "status": lambda status, _: status in ("finished", "unfinished", "diverged"),
    "config": _is_config,
    "classes": lambda tasks, _: (
        isinstance(tasks, list)
        and bool(tasks)
        and all(
            isinstance(names, list) and all(isinstance(name, str) for name in names)
            for names in tasks
        )
    ),
    "scored_on": lambda part, _: part in ("test", "validation"),
    "checksums": lambda sums, _: sums is None or all(type(x) is str for x in sums.values()),
    "accuracy": _is_accuracy,
    "accuracy_before": _is_one_a_task,
    "accuracy_untrained": _is_one_a_task,
    "train_seconds": lambda seconds, _: _are([seconds], 1, 0),
    "state_bytes": lambda size, _: size is None or _are([size], 1, 0),
    "analysis": _is_analysis,
    "class_names": lambda names, _: (
        names is None or (isinstance(names, list) and all(type(name) is str for name in names))
    ),
    "confusion": _is_confusion,
    "train_samples": lambda counts, results: (
        counts is None or _are(counts, len(results["classes"]), 1)
    ),
    "anytime": lambda curve, _: (
        curve is None
        or (
            _are(curve["samples"], len(curve["samples"]), 1)
            and _are(curve["accuracy"], len(curve["samples"]), 0, 100)
        )
    ),
    "test_samples": lambda counts, results: (
        counts is None or _are(counts, len(results["accuracy"]["class_il"]), 1)
    ),
}


def write(results: dict[str, Any], folder: Path) -> None:
    """Writes the folder's `results.json`."""
    text = json.dumps(results, indent=1, ensure_ascii=False) + "\n"
    # A path's undecodable bytes become the escapes that JSON itself has for them.
    data = text.encode(errors="backslashreplace")
    write_whole(folder / RESULTS, lambda stream: stream.write(data))


class Estimate(NamedTuple):
    """A mean over seeds, and its spread: a standard deviation, or half of a 95% interval."""

    mean: float | None
    spread: float | None
    digits: int = 2
    interval: bool = False

    def __str__(self) -> str:
        if self.mean is None:
            return "undefined"
        style = f"{'+' * self.interval}z.{self.digits}f"
        if self.spread is None:
            return f"{self.mean:{style}}"
        if self.interval:
            low, high = self.mean - self.spread, self.mean + self.spread
            return f"{self.mean:{style}} [{low:{style}}, {high:{style}}]"
        return f"{self.mean:{style}} ± {self.spread:{style}}"


def estimate(values: Iterable[float | None], digits: int = 2) -> Estimate:
    """The mean and the standard deviation. Both are undefined if any value is."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    if not known or len(known) < len(listed):
        return Estimate(None, None)
    return Estimate(statistics.fmean(known), statistics.stdev(known) if known[1:] else None, digits)
