"""The summaries of a matrix of any metric, be it an accuracy or a loss."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from clkernels.analysis.metrics import accuracy_metrics

Scores = Sequence[Sequence[Mapping[str, float | None] | None]]
"""Row t holds the metrics on tasks 0..t after task t, and None for a task that was not scored."""

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|distance|(?<![a-z])(err|ppl|nll|[wct]er|r?mse|map?e)(?![a-z])"
)


def lower_is_better(metric: str) -> bool:
    """Whether the name is that of a loss or an error."""
    return bool(_LOWER_IS_BETTER.search(metric.lower()))


def score_metrics(scores: Scores) -> dict[str, dict[str, Any]]:
    """For each metric: its `matrix`, its `final` mean over tasks, and its `forgetting`.

    Forgetting is how much worse a task ends than its best earlier score, averaged over all tasks
    but the last. It is positive for a loss that rose and for an accuracy that fell. What a missing
    score leaves undefined is None.
    """
    summaries = {}
    for name in dict.fromkeys(name for row in scores for cell in row for name in cell or ()):
        matrix: list[list[Any]] = [[(cell or {}).get(name) for cell in row] for row in scores]
        final = None if None in matrix[-1] else sum(matrix[-1]) / len(matrix[-1])
        forgetting = None
        if not any(None in row for row in matrix):
            sign = -1 if lower_is_better(name) else 1
            forgetting = accuracy_metrics([[sign * x for x in row] for row in matrix])["forgetting"]
        summaries[name] = {"matrix": matrix, "final": final, "forgetting": forgetting}
    return summaries
