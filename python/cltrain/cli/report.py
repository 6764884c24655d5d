"""`clkernels report`."""

import dataclasses
from pathlib import Path

from cltrain.errors import InputError, notify
from cltrain.options import fields
from cltrain.options.sweep_options import Layout
from cltrain.progress import display
from cltrain.report import bounds, choices, page, paper, runs
from cltrain.report.paper import check_usable


def main(
    folders: list[str],
    out: str | None = None,
    baseline: str | None = None,
    columns: str | None = None,
    metrics: str | None = None,
    names: list[str] | None = None,
    pdf: bool = False,
    **constants: str | None,
) -> int:
    """Writes a report that compares the runs in the folders."""
    paths = [Path(folder).expanduser() for folder in folders]
    assumed = fields.build(bounds.Constants, {k: v for k, v in constants.items() if v is not None})
    given = {k: v for k, v in {"columns": columns, "metrics": metrics}.items() if v is not None}
    flags, renamed = fields.converted(Layout, given, "table."), dict(map(_renaming, names or ()))
    if pdf:
        check_usable()
    comparisons = runs.gather(paths, baseline)
    layout, stored_names = runs.table_options(comparisons)
    table = paper.build(comparisons, dataclasses.replace(layout, **flags), stored_names | renamed)
    first = paths[0] if paths[0].is_dir() else paths[0].parent
    folder = Path(out) if out else first / "report"
    file = page.write(comparisons, table, folder, assumed, compiles=pdf)
    if caution := choices.warning(comparisons):
        notify(caution)
    console = display.console()
    for path, cause in comparisons[0].left_out:
        console.print(f"Left out {path}: {cause}", soft_wrap=True)
    console.print(f"Wrote {file}" + f" and {folder / table.stem}.pdf" * pdf, soft_wrap=True)
    return 0


def _renaming(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not (old and sign):
        raise InputError(f"--name takes OLD=NEW, as in derpp=DER++, not {text!r}")
    return old, new
