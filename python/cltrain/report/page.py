"""Writing the report: one self-contained page, and its figures and tables as separate files."""

import base64
import mimetypes
import re
from pathlib import Path

import jinja2

from cltrain.errors import InputError
from cltrain.report import figures, tables
from cltrain.report.runs import Comparison, dataset_name

_MARK = '<meta name="generator" content="clkernels">'


def write(comparison: Comparison, folder: Path) -> Path:
    """Writes the report, and returns its page. It replaces an earlier report, and nothing else."""
    groups, page = comparison.groups, folder / "index.html"
    pictures, sheets = figures.build(groups), tables.build(groups)
    parts: list[figures.Picture | tables.Table] = [*pictures.values(), *sheets.values()]
    files = {name: contents for part in parts for name, contents in part.files().items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cltrain", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    html = environment.get_template("page.html").render(
        comparison=comparison,
        first=groups[0].outcomes[0],
        dataset=dataset_name(groups[0].outcomes[0]),
        titles=tables.titles(groups),
        pictures=pictures,
        tables=sheets,
        inline=lambda name: _as_address(name, files[name]),
    )
    files[page.name] = html.encode(errors="replace")
    try:
        ours = page.is_file() and _MARK.encode() in page.read_bytes()
        if taken := [name for name in files if (folder / name).exists() and not ours]:
            raise InputError(f"{folder} holds {taken[0]} but no report: choose another --out")
        if ours:  # old files that this report does not replace would look current
            for name in re.findall(r'download="([\w-]+\.\w+)"', page.read_text("utf-8")):
                for stale in (name, name.replace(".pdf", ".png")):
                    (folder / stale).unlink(missing_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in reversed(files.items()):  # the page first, as it marks the folder
            (folder / name).write_bytes(contents)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    return page


def _as_address(name: str, contents: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] or "text/plain"
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
