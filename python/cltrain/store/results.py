"""`results.json`: its summaries, reading it, and writing it."""

import json
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from cltrain.options.fields import Count, Size, Weight
from cltrain.store import schema, upgrade
from cltrain.store.folder import RESULTS, write_whole

FORMAT = 1
_KINDS = ("class_il", "task_il")
SUMMARY_KEYS = {
    "class-il": "class_il",
    "task-il": "task_il",
    "accuracy": "accuracy",
    "average-incremental": "average_incremental_accuracy",
    "auc": "auc",
    "forgetting": "forgetting",
    "top-5": "top5_accuracy",
    "prequential": "prequential_accuracy",
    "worst-case": "worst_case_accuracy",
    "stability-gap": "stability_gap",
}
"""For the name of a figure in a sweep file, its key in `summarize`."""
DECOMPOSITION = {
    "igg": "IGG",
    "empirical_forgetting": "Empirical forgetting",
    "cgg": "CGG",
    "expected_forgetting": "Expected forgetting",
    "cga": "CGA",
}
METRICS = {
    "final_accuracy": "Final accuracy",
    "average_accuracy": "Average accuracy",
    "backward_transfer": "Backward transfer",
    "forward_transfer": "Forward transfer",
    "forgetting": "Forgetting",
    "forgetting_from_peak": "From peak",
    "forgetting_from_first": "From first",
    "forgetting_stepwise": "Stepwise",
}
STABILITY = {
    "min_accuracy": "Minimum accuracy",
    "worst_case_accuracy": "Worst-case accuracy",
    "stability_gap": "Stability gap",
}

_Percent = Annotated[float, "between 0 and 100", lambda value: 0 <= value <= 100]
_Samples = Annotated[float, "at least 1", lambda value: value >= 1]


def _keyed(keys: Iterable[str], kind: Any) -> Any:
    """The layout of a dictionary that has a value of this kind under each key."""
    return TypedDict("Keyed", dict.fromkeys(keys, kind))  # type: ignore[operator]


_Matrices: Any = _keyed(_KINDS, list[list[_Percent] | None])
_OneForEachTask: Any = _keyed(_KINDS, list[_Percent])
_Metrics: Any = _keyed(_KINDS, _keyed(METRICS, float | None))
_Stability: Any = _keyed(STABILITY, float | None)
_Parts: Any = _keyed(DECOMPOSITION, float | None)
_PartsByTask: Any = _keyed(DECOMPOSITION, list[float | None])


class _Analysis(_Parts):
    absolute: _Parts
    per_task: _PartsByTask


class _Curve(TypedDict):
    samples: list[_Samples]
    accuracy: list[_Percent]
    by_task: NotRequired[list[list[_Percent] | None]]
    worst_case: NotRequired[list[_Percent] | None]


class _Prequential(TypedDict):
    hits: Size
    samples: Size


_ZeroShot: Any = _keyed(("before", "after", "cost"), float | None)


class ConfigLayout(TypedDict):
    """The options that a report depends on. It shows any other as it finds it."""

    method: str
    seed: int
    scenario: NotRequired[str]
    method_options: NotRequired[dict[str, Any]]
    add_options: NotRequired[dict[str, dict[str, Any]]]
    refresh_options: NotRequired[dict[str, Any]]
    natural_options: NotRequired[dict[str, Any]]


class _Layout(TypedDict):
    """The keys that a report or a sweep uses."""

    status: Literal["finished", "unfinished", "diverged"]
    config: ConfigLayout
    classes: list[list[str]]
    class_names: list[str] | None
    scored_on: Literal["test", "validation"]
    checksums: dict[str, str]
    accuracy: _Matrices
    accuracy_before: NotRequired[_OneForEachTask | None]
    accuracy_untrained: NotRequired[_OneForEachTask | None]
    metrics: _Metrics | None
    confusion: list[list[Size]] | None
    train_samples: list[_Samples] | None
    test_samples: list[Count] | None
    train_seconds: Weight
    state_bytes: NotRequired[Weight | None]
    flops: NotRequired[Weight | None]
    peak_memory_bytes: NotRequired[Weight | None]
    top5: NotRequired[list[_Percent | None]]
    prequential: NotRequired[_Prequential]
    anytime: NotRequired[_Curve | None]
    stability: NotRequired[_Stability | None]
    analysis: NotRequired[_Analysis]
    zero_shot: NotRequired[list[_ZeroShot]]


def read(file: Path) -> dict[str, Any]:
    """The contents of a `results.json` of any release, in today's shape."""
    stored = schema.read_json(file)
    schema.check_format(file, stored, FORMAT, "result")
    results = upgrade.results(stored)
    schema.check(file, results, _Layout)
    if key := _of_wrong_size(results):
        raise schema.damaged(file, key)
    return results | {"metrics": results["metrics"] or metrics(results)}


def _of_wrong_size(results: dict[str, Any]) -> str | None:
    """The first key whose lists do not go with the number of tasks or of classes."""
    tasks, done = len(results["classes"]), len(results["accuracy"]["class_il"])
    if not tasks:
        return "classes"
    finished = results["status"] == "finished"
    for rows in (results["accuracy"][kind] for kind in _KINDS):
        if not _is_triangle(rows, tasks if finished else done) or (finished and not rows[-1]):
            return "accuracy"
    for key in ("accuracy_before", "accuracy_untrained"):
        if results.get(key) and any(len(results[key][kind]) != done for kind in _KINDS):
            return key
    for key, count in (("train_samples", tasks), ("test_samples", done)):
        if results[key] is not None and len(results[key]) != count:
            return key
    if (curve := results.get("anytime")) and not _has_each_point(curve):
        return "anytime"
    analysis = results.get("analysis")
    if analysis and any(len(analysis["per_task"][key]) != tasks - 1 for key in DECOMPOSITION):
        return "analysis"
    names, counts = results["class_names"], results["confusion"] or []
    if names and any(len(row) != 3 or max(row[:2]) >= len(names) for row in counts):
        return "confusion"
    return None


def _has_each_point(curve: dict[str, Any]) -> bool:
    columns = (curve.get(key) for key in ("accuracy", "by_task", "worst_case"))
    fit = all(column is None or len(column) == len(curve["samples"]) for column in columns)
    return fit and [] not in curve.get("by_task", ())


def _is_triangle(rows: list[Any], count: int) -> bool:
    """Whether there are so many rows, and each that was scored has the tasks up to its own."""
    fits = (row is None or len(row) == number for number, row in enumerate(rows, 1))
    return len(rows) == count and all(fits)


def metrics(results: Mapping[str, Any]) -> dict[str, dict[str, float | None]]:
    """Forgetting, transfer and the other metrics, for each kind of accuracy.

    It loads torch, so a report takes those that the run has stored.
    """
    from clkernels.analysis import accuracy_metrics

    before, untrained = (results.get(f"accuracy_{key}") or {} for key in ("before", "untrained"))
    return {
        kind: accuracy_metrics(
            results["accuracy"][kind], before=before.get(kind), untrained=untrained.get(kind)
        )
        for kind in _KINDS
    }


def summarize(results: Mapping[str, Any]) -> dict[str, float | None]:
    """The figures after the last task. What is undefined is None."""
    accuracy, counts = results["accuracy"], results["test_samples"]
    summary: dict[str, float | None] = {kind: mean_of_last(accuracy[kind]) for kind in _KINDS}
    rows = accuracy["class_il"] if counts else []
    shares = [row and statistics.fmean(row, counts[: len(row)]) for row in rows]
    summary |= {
        "forgetting": results["metrics"]["class_il"]["forgetting"],
        "accuracy": shares[-1] if shares else None,
        "average_incremental_accuracy": estimate(shares).mean,
        "top5_accuracy": (results.get("top5") or [None])[-1],
    }
    if curve := results.get("anytime"):
        summary["auc"] = statistics.fmean(curve["accuracy"]) if curve["accuracy"] else None
        summary |= {key: (results.get("stability") or {}).get(key) for key in STABILITY}
    if stream := results.get("prequential"):
        hits, samples = stream["hits"], stream["samples"]
        summary["prequential_accuracy"] = 100 * hits / samples if samples else None
    return summary


def mean_of_last(rows: list[list[float] | None]) -> float | None:
    """The mean of a matrix's last row, or None if the latest task was not scored."""
    return statistics.fmean(rows[-1]) if rows and rows[-1] else None


def base_and_new(results: Mapping[str, Any]) -> dict[str, float | None]:
    """The accuracy on the first task, that on all later ones, and their harmonic mean."""
    if len(counts := results["test_samples"] or []) < 2 or not results["accuracy"]["class_il"][-1]:
        return dict.fromkeys(["base_accuracy", "new_accuracy", "harmonic_mean"])
    base, *later = results["accuracy"]["class_il"][-1]
    new = statistics.fmean(later, counts[1:])
    mean = float(statistics.harmonic_mean([base, new]))
    return {"base_accuracy": base, "new_accuracy": new, "harmonic_mean": mean}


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
        style = f"+z.{self.digits}f" if self.interval else f"z.{self.digits}f"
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
