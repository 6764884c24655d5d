"""Each class's accuracy and the classes that it is taken for, from the runs' confusion counts."""

from typing import Any

import numpy as np

from cltrain.report.comparing import Group


def counted(group: Group, names: list[str] | None = None) -> list[dict[str, Any]]:
    """The counts of each run that has them, with its classes numbered as in `names`.

    Without `names`, they are numbered as in the first run.
    """
    runs = [run for run in group.outcomes if run["confusion"] and run["class_names"]]
    names = names or (runs[0]["class_names"] if runs else [])
    found = []
    for run in runs:
        if sorted(run["class_names"]) == sorted(names):
            # Classes of the same name are matched in their order.
            own, wanted = (np.argsort(each, kind="stable") for each in (run["class_names"], names))
            numbers = dict(zip(own, wanted, strict=True))
            rows = [[numbers[a], numbers[b], n] for a, b, n in run["confusion"]]
            found.append({"class_names": names, "confusion": rows})
    return found


def accuracies(outcome: dict[str, Any]) -> list[float | None]:
    """The percentage of right answers for each class, or None if it has no scored sample."""
    true, predicted, counts = np.array(outcome["confusion"]).T
    totals, right = (
        np.bincount(true, weights, len(outcome["class_names"]))
        for weights in (counts, counts * (true == predicted))
    )
    return [float(100 * a / b) if b else None for a, b in zip(right, totals, strict=True)]


def confusion(group: Group, most: int) -> tuple[list[str], np.ndarray]:
    """Class names, and the percentage of each one's samples that are predicted as each.

    Of more than `most` classes, it keeps those that are involved in the most mistakes.
    """
    runs = counted(group)
    names = runs[0]["class_names"]
    true, predicted, counts = np.concatenate([run["confusion"] for run in runs]).T
    wrong = counts * (true != predicted)
    mistakes = np.bincount(true, wrong, len(names)) + np.bincount(predicted, wrong, len(names))
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:most])
    shown = np.isin(true, kept) & np.isin(predicted, kept)
    matrix = np.zeros((len(kept), len(kept)))
    places = kept.searchsorted(true[shown]), kept.searchsorted(predicted[shown])
    np.add.at(matrix, places, counts[shown])
    totals = np.bincount(true, counts, len(names))[kept, None]
    return [names[label] for label in kept], 100 * matrix / np.where(totals, totals, np.nan)
