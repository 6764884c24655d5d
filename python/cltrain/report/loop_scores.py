"""`scores.json`, which `clkernels.integrations.Continual` writes in another package's loop.

Such a run has the loop's own metrics in place of accuracies, and knows no classes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from cltrain.store import schema
from cltrain.store.results import ConfigLayout, Estimate, estimate

FILE = "scores.json"
_FORMAT = 1
NOTE = (
    "A metric is the mean over tasks after the last one. Its forgetting is how much worse an "
    "earlier task ends than its best score before, whether the metric is a loss or an accuracy."
)


class _Layout(TypedDict):
    config: ConfigLayout
    tasks: list[str | None]
    scores: list[list[dict[str, float | None] | None]]


def read(file: Path) -> dict[str, Any]:
    """The file's contents, with the summaries of each metric under "metrics"."""
    from clkernels.analysis import score_metrics  # loads torch

    stored = schema.read_json(file)
    schema.check_format(file, stored, _FORMAT, "result")
    schema.check(file, stored, _Layout)
    if list(map(len, stored["scores"])) != list(range(1, len(stored["tasks"]) + 1)):
        raise schema.damaged(file, "scores")
    metrics = score_metrics(stored["scores"])
    outcome = {"config": stored["config"], "tasks": stored["tasks"], "metrics": metrics}
    status = {"status": "finished"} if metrics else {"status": "", "error": "it has no scores"}
    return outcome | status | {"scored_on": "evaluation", "checksums": {}}


def is_of_a_loop(outcome: dict[str, Any]) -> bool:
    """Whether `read` made it."""
    return outcome["scored_on"] == "evaluation"


def metrics_of(outcomes: Iterable[dict[str, Any]]) -> list[str]:
    """The names of the metrics that any of the runs has."""
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome["metrics"]))


def titles(outcomes: Iterable[dict[str, Any]]) -> dict[str, str]:
    """For each figure of a table, its key and its title."""
    return {
        f"{figure} {name}": name if figure == "final" else f"Forgetting of {name}"
        for name in metrics_of(outcomes)
        for figure in ("final", "forgetting")
    }


def figure(outcome: dict[str, Any], key: str) -> float | None:
    """One run's value of a figure that `titles` names."""
    kind, name = key.split(" ", 1)
    return outcome["metrics"].get(name, {}).get(kind)


def matrix(outcome: dict[str, Any], name: str) -> list[list[float | None]]:
    """Row t holds the metric on tasks 0..t after task t."""
    missing = [[None] * (task + 1) for task in range(len(outcome["tasks"]))]
    return outcome["metrics"].get(name, {}).get("matrix", missing)


def is_cost(key: str) -> bool:
    """Whether less of the figure is better."""
    from clkernels.analysis import lower_is_better

    kind, name = key.split(" ", 1)
    return kind == "forgetting" or lower_is_better(name)


def digits(outcomes: Iterable[dict[str, Any]], name: str) -> int:
    """The decimals of a metric: three for a loss or a share, and one for a percentage."""
    values = (abs(x or 0) for outcome in outcomes for row in matrix(outcome, name) for x in row)
    return 1 if max(values) > 20 else 3


def summary(outcomes: list[dict[str, Any]], key: str) -> Estimate:
    """A figure over seeds."""
    values = (figure(outcome, key) for outcome in outcomes)
    return estimate(values, digits(outcomes, key.split(" ", 1)[1]))
