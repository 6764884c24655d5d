"""`clkernels report`."""

import argparse
import dataclasses
from pathlib import Path

from cltrain.errors import InputError, notify
from cltrain.options import fields
from cltrain.options.sweep_file import Layout
from cltrain.progress import display


def add_flags(parser: argparse.ArgumentParser, _words: list[str]) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="Searched for results.json.")
    parser.add_argument("--out", metavar="DIR", help="Default: report/ in the first DIR.")
    parser.add_argument(
        "--baseline", metavar="X", help="A setting's name or folder, for the paired differences."
    )
    for name, text in fields.help_texts(Layout).items():
        parser.add_argument(f"--table.{name}", dest=name, metavar="X", help=text)
    naming = 'Rename a row or a column of the table, as in "derpp=DER++". It may be repeated.'
    parser.add_argument("--name", dest="names", action="append", metavar="OLD=NEW", help=naming)
    parser.add_argument("--pdf", action="store_true", help="Also compile the table, with pdflatex.")
    for name, what in (("lipschitz", "L"), ("smoothness", "β"), ("loss-bound", "largest value")):
        parser.add_argument(f"--{name}", metavar="X", help=f"The loss's {what}, for the bounds.")


def main(
    folders: list[str],
    out: str | None = None,
    baseline: str | None = None,
    names: list[str] | None = None,
    pdf: bool = False,
    **flags: str,
) -> int:
    """Writes a report that compares the runs in the folders."""
    from cltrain.report import bounds, comparing, page, paper, tables

    paths = [Path(folder).expanduser() for folder in folders]
    of_table = {name: flags.pop(name) for name in vars(Layout()) if name in flags}
    given, renamed = fields.converted(Layout, of_table, "table."), dict(map(_renaming, names or ()))
    assumed = fields.build(bounds.Constants, flags)
    if pdf:
        paper.check_compiler()
    comparisons = comparing.gather(paths, baseline)
    layout, stored_names = comparing.table_options(comparisons)
    table = paper.build(comparisons, dataclasses.replace(layout, **given), stored_names | renamed)
    first = paths[0] if paths[0].is_dir() else paths[0].parent
    folder = Path(out) if out else first / "report"
    file = page.write(
        comparisons, table, folder, assumed, compiles=pdf, names=stored_names | renamed
    )
    if caution := tables.tuning_caution(comparisons):
        notify(caution)
    console = display.console()
    for path, cause in comparisons[0].left_out:
        console.print(f"Left out {path}: {cause}", soft_wrap=True)
    written = f"{file} and {folder / table.stem}.pdf" if pdf else file
    console.print(f"Wrote {written}", soft_wrap=True)
    return 0


def _renaming(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not (old and sign):
        raise InputError(f"--name takes OLD=NEW, as in derpp=DER++, not {text!r}")
    return old, new
