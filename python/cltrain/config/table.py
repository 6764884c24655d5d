"""The options of the table that has methods as rows: the `table.*` keys, and `names`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from cltrain.config.options import ORDER
from cltrain.errors import InputError, check_known

Metric = Literal[
    "class-il", "task-il", "accuracy", "average-incremental", "auc", "forgetting", "time", "memory"
]


@dataclass(frozen=True)
class Layout:
    """The `table.*` keys of a sweep file, which are also flags of `clkernels report`."""

    columns: tuple[str, ...] = ()
    """The options whose values get columns of their own, beside the data sets and protocols. If
    not given: the buffer's size, where a method has several."""
    metrics: tuple[Metric, ...] = ()
    """The figures in each column. If not given: the accuracies, the time and the memory."""

    def columns_among(self, options: Collection[str]) -> list[str]:
        """The columns' options as their keys are spelled. Each must be one of `options`."""
        keys = [name.lower().lstrip("-").replace("-", "_") for name in self.columns]
        known = sorted(set(options) - {"seed", *ORDER})  # A cell is a mean over these.
        for key in keys:
            check_known("option in table.columns", key, known)
        return keys


def names_from(given: Any) -> dict[str, str]:
    """Checks the names that a user has given to rows and columns."""
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) for pair in given.items() for text in pair
    ):
        raise InputError("names must hold lines such as `derpp: DER++`")
    return dict(given)
