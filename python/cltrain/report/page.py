"""Writing the report: self-contained pages, and their figures and tables as separate files."""

import base64
import contextlib
import mimetypes
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from cltrain.errors import InputError
from cltrain.report import bounds, figures, loop_scores, paper, published, tables
from cltrain.report.comparing import Comparison
from cltrain.report.paper import PaperTable

_MARK = '<meta name="generator" content="clkernels">'
_PAGE = "index.html"


def write(
    comparisons: Sequence[Comparison],
    table: PaperTable,
    folder: Path,
    constants: bounds.Constants | None = None,
    *,
    compiles: bool = False,
    names: Mapping[str, str] | None = None,
) -> Path:
    """Writes the report, and returns its page. It replaces an earlier report, and nothing else.

    With several data sets or protocols, the details of each go to a page in a folder of its own.
    """
    tuning = tables.tuning(comparisons)
    beside = published.table(comparisons, names or {})
    files = _files(filter(None, [table, tuning, beside]))
    if compiles:
        files[f"{table.stem}.pdf"] = paper.compiled(table.latex())
    overview = {
        "paper": table,
        "has_pdf": compiles,
        "tuning": tuning,
        "published": beside,
        "caution": tables.tuning_caution(comparisons),
        "left_out": comparisons[0].left_out,
    }
    if len(comparisons) == 1:
        pages = {folder: _page(comparisons[0], constants, overview, files)}
    else:
        parts = {f"part-{number}": part for number, part in enumerate(comparisons, 1)}
        pages = {folder: _page(None, constants, overview | {"parts": parts}, files)}
        pages |= {folder / name: _page(part, constants, {}, {}) for name, part in parts.items()}
    try:
        for place, contents in pages.items():
            taken = [name for name in contents if (place / name).exists()]
            if taken and not _holds_report(place):
                raise InputError(f"{place} holds {taken[0]} but no report: choose another --out")
        _remove_report(folder)
        for place, contents in pages.items():
            place.mkdir(parents=True, exist_ok=True)
            for name, data in reversed(contents.items()):  # the page first, as it marks the folder
                (place / name).write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    return folder / _PAGE


def _files(parts: Iterable[Any]) -> dict[str, bytes]:
    return {name: contents for part in parts for name, contents in part.files().items()}


def _page(
    comparison: Comparison | None,
    constants: bounds.Constants | None,
    overview: Mapping[str, Any],
    files: Mapping[str, bytes],
) -> dict[str, bytes]:
    """The files of one folder, of which the page is the last."""
    values: dict[str, Any] = {"paper": None, "parts": {}, "comparison": comparison, **overview}
    files = dict(files)
    if comparison is not None:
        groups = comparison.groups
        pictures, sheets = figures.build(groups), tables.build(groups, constants)
        files |= _files([*pictures.values(), *sheets.values()])
        values |= {"first": groups[0].outcomes[0], "titles": tables.titles(groups)}
        values |= {"pictures": pictures, "tables": sheets, "loop_metrics": []}
        if loop_scores.is_of_a_loop(groups[0].outcomes[0]):
            outcomes = (outcome for group in groups for outcome in group.outcomes)
            values["loop_metrics"] = loop_scores.metrics_of(outcomes)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cltrain", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    template = environment.get_template("page.html")
    html = template.render(values, inline=lambda name: _as_address(name, files[name]))
    return files | {_PAGE: html.encode(errors="replace")}


def _holds_report(folder: Path) -> bool:
    return (folder / _PAGE).is_file() and _MARK.encode() in (folder / _PAGE).read_bytes()


def _remove_report(folder: Path) -> None:
    """Old files that a new report does not replace would look current."""
    if not _holds_report(folder):
        return
    html = (folder / _PAGE).read_text("utf-8")
    for name in re.findall(r'download="([\w-]+\.\w+)"', html):
        (folder / name).unlink(missing_ok=True)
        if name != "table.pdf":  # A figure has a PNG beside its PDF.
            (folder / name.replace(".pdf", ".png")).unlink(missing_ok=True)
    for name in re.findall(r'href="(part-\d+)/', html):
        if _holds_report(part := folder / name):
            _remove_report(part)
            (part / _PAGE).unlink()
            with contextlib.suppress(OSError):  # The user may have put other files there.
                part.rmdir()


def _as_address(name: str, contents: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "text/plain"
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
