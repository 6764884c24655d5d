"""The usual summaries of an accuracy matrix."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from statistics import fmean


def accuracy_metrics(
    rows: Sequence[Sequence[float] | None],
    *,
    before: Sequence[float] | None = None,
    untrained: Sequence[float] | None = None,
) -> dict[str, float | None]:
    """Accuracy, transfer, and the four things that "forgetting" means. What is undefined is None.

    `final_accuracy` is the mean of the last row, and `average_accuracy` that of the rows' means.
    `forward_transfer` is a later task's accuracy just before its training, minus the untrained
    model's. The others are means over the earlier tasks. `backward_transfer` is a task's last
    accuracy minus its first, and `forgetting_from_first` is the opposite. `forgetting` is its best
    accuracy before the last row minus its last, and `forgetting_from_peak` counts the last row in
    the best. `forgetting_stepwise` is the mean drop from one row to the next.

    Args:
        rows: row t holds the accuracies on tasks 0..t after task t. Further entries are ignored.
            A row that was not scored is None, and so is every figure that needs it.
        before, untrained: for each task, the accuracy just before its training, and that of the
            untrained model. Forward transfer needs both.
    """
    for number, row in enumerate(rows):
        if row is not None and len(row) <= number:
            raise ValueError(f"row {number} has {len(row)} accuracies, but needs {number + 1}")
    known = [list(map(float, row[: t + 1])) for t, row in enumerate(rows) if row is not None]
    last = known[-1] if known and rows[-1] is not None else []
    whole = known if len(known) == len(rows) else []
    gains = []
    if before is not None and untrained is not None:
        if not len(before) == len(untrained) == len(rows):
            raise ValueError(
                f"before and untrained need one accuracy for each of {len(rows)} tasks"
            )
        gains = [float(now - then) for now, then in zip(before, untrained, strict=True)][1:]
    histories = [[row[task] for row in whole[task:]] for task in range(len(whole) - 1)]
    drops = (fmean(old) - fmean(new[:-1]) for old, new in itertools.pairwise(whole))
    return {
        "final_accuracy": _mean(last),
        "average_accuracy": _mean(map(fmean, whole)),
        "backward_transfer": _mean(history[-1] - history[0] for history in histories),
        "forward_transfer": _mean(gains),
        "forgetting": _mean(max(history[:-1]) - history[-1] for history in histories),
        "forgetting_from_peak": _mean(max(history) - history[-1] for history in histories),
        "forgetting_from_first": _mean(history[0] - history[-1] for history in histories),
        "forgetting_stepwise": _mean(drops),
    }


def stability_curves(rows: Iterable[Sequence[float]]) -> dict[str, list[float | None]]:
    """What scoring during training shows (De Lange et al., 2023), with a figure for each row.

    `min_accuracy` is the mean over the earlier tasks of each one's lowest accuracy since its
    training ended. `worst_case_accuracy` is the mean of those minima and the current task's
    accuracy. `stability_gap` is how far the earlier tasks now lie above their minima: what was
    lost and then regained. The first and the last are None in the first task.

    Args:
        rows: one for each evaluation, in order. During task k it has the accuracies on tasks 0..k.
    """
    lowest: list[float] = []
    curves: dict[str, list[float | None]] = {
        key: [] for key in ("min_accuracy", "worst_case_accuracy", "stability_gap")
    }
    for number, row in enumerate(rows):
        if len(row) <= len(lowest):
            raise ValueError(f"row {number} has {len(row)} accuracies, but needs {len(lowest) + 1}")
        *earlier, current = map(float, row)
        lowest = [*map(min, lowest, earlier), *earlier[len(lowest) :]]
        curves["min_accuracy"].append(_mean(lowest))
        curves["worst_case_accuracy"].append(fmean([*lowest, current]))
        curves["stability_gap"].append(_mean(map(operator.sub, earlier, lowest)))
    return curves


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
