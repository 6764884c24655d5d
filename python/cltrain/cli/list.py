"""`clkernels list`. It loads no torch."""

from collections.abc import Sequence

from rich.table import Column, Table

from cltrain.config.options import METHODS
from cltrain.config.presets import PRESETS
from cltrain.config.settings import resolve
from cltrain.data.names import DATASETS
from cltrain.output import display


def _preset(name: str) -> tuple[str, ...]:
    config = resolve({"preset": name}).config
    return name, config.method, config.dataset, config.model.partition(".")[0]


def main(what: str | None = None) -> int:
    tables: dict[str, tuple[tuple[str, ...], Sequence[tuple[str, ...]]]] = {
        "methods": (("--method", ""), [(name, own.summary) for name, own in METHODS.items()]),
        "datasets": (
            ("--dataset", ""),
            [
                *DATASETS.items(),
                ("a path", "an npz file, a folder of class folders, a CSV manifest"),
            ],
        ),
        "presets": (("--preset", "method", "data set", "model"), list(map(_preset, PRESETS))),
    }
    for (first, *others), rows in (own for name, own in tables.items() if what in (None, name)):
        columns = (Column(title, overflow="fold") for title in others)
        table = Table(Column(first, no_wrap=True), *columns, box=display.BOX, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        display.console().print(table)
    return 0
