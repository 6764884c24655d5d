"""`clkernels list`. It loads no torch."""

import argparse
from collections.abc import Sequence

from rich.table import Column, Table

from cltrain.options.presets import DATASETS, PRESETS
from cltrain.progress import display
from cltrain.strategy import registry


def add_flags(parser: argparse.ArgumentParser, _words: list[str]) -> None:
    parser.add_argument("what", nargs="?", default=None, choices=["methods", "datasets", "presets"])


def _preset(name: str) -> tuple[str, ...]:
    preset = PRESETS[name]
    return name, preset["method"], preset["dataset"], preset["model"].partition(".")[0]


def main(what: str | None = None) -> int:
    """Prints the tables of methods, data sets and presets, or one of them."""
    methods = registry.installed() | registry.built_in(registry.METHOD)
    tables: dict[str, tuple[tuple[str, ...], Sequence[tuple[str, ...]]]] = {
        "methods": (("--method", ""), [(name, entry.summary) for name, entry in methods.items()]),
        "datasets": (
            ("--dataset", ""),
            [
                *DATASETS.items(),
                ("a path", "an npz file, a folder of class folders, a CSV manifest"),
            ],
        ),
        "presets": (("--preset", "method", "data set", "model"), list(map(_preset, PRESETS))),
    }
    for (first, *others), rows in (t for name, t in tables.items() if what in (None, name)):
        columns = (Column(title, overflow="fold") for title in others)
        table = Table(Column(first, no_wrap=True), *columns, box=display.BOX, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        display.console().print(table)
    return 0
