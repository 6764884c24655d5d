"""`clkernels cache`. It loads no torch."""

import argparse
import datetime

from rich.table import Column, Table
from rich.text import Text

from cltrain.features.store import Store
from cltrain.options.run import CacheOptions
from cltrain.progress import display


def add_flags(parser: argparse.ArgumentParser, _words: list[str]) -> None:
    parser.add_argument("action", nargs="?", default="show", choices=["show", "clear"])
    parser.add_argument("--cache-dir", metavar="DIR", help="As it was given to the runs.")


def main(action: str, cache_dir: str | None = None) -> int:
    """Lists what the store of features holds, or empties it."""
    store = Store(CacheOptions(cache_dir=cache_dir))
    if action == "clear":
        size = store.size()
        store.clear()
        print(f"Freed {_megabytes(size)} in {store.folder}")
        return 0
    listing = store.listing()
    print(f"The store of features in {store.folder} takes {_megabytes(store.size())}")
    if listing:
        table = Table(Column("model", overflow="fold"), "entries", "size", "used", box=display.BOX)
        for name, entries, size, used in listing:
            time = f"{datetime.datetime.fromtimestamp(used):%Y-%m-%d %H:%M}"
            table.add_row(Text(name), f"{entries:,}", _megabytes(size), time)
        display.console().print(table)
    return 0


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
