"""A table of texts, as CSV or JSONL. Its labels, splits and tasks are read as a manifest's are."""

import contextlib
import csv
import io
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.convert.tokens import cleaned
from cltrain.data.dataset import is_missing
from cltrain.data.read import manifest, table
from cltrain.data.read.table import Records, Row
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.text import read_text

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
SUFFIXES = ".csv", ".tsv", *JSON_SUFFIXES
_TEXTS = [
    *("text", "texts", "sentence", "utterance", "query", "question", "message", "review", "tweet"),
    *("comment", "content", "body", "document", "description", "prompt", "input"),
]
_LABELS = *table.HEADINGS["label"], "intent", "topic", "sentiment"
# A table of one column gets the first, since its texts may hold the others without quotes.
_SEPARATORS = "\t,;|"
_TOTALS = "total", "grand total", "sum"
_MOST_KEYS = 1000


class Table(NamedTuple):
    """The headings of a table, and its rows."""

    header: list[str]
    records: Records


class Columns(NamedTuple):
    """The headings that the user has named."""

    text: str | None = None
    label: str | None = None
    usual: str | None = None
    """The heading that the run's earlier texts had, which is taken where it occurs."""

    def places(self, header: list[str]) -> dict[str, int]:
        """The places of the columns sample, label, task and split, as far as a header has them."""
        wanted = {
            "sample": [table.plain_heading(self.text)] if self.text else self._texts(),
            "label": [table.plain_heading(self.label)] if self.label else _LABELS,
        }
        return table.places_of(header, {**table.HEADINGS, **wanted})

    def text_place(self, header: list[str]) -> int:
        """The place of the texts."""
        if self.text:
            return table.place_of(self.text, header, "--text-column")
        _refuse_rivals(header, self._texts(), self.label, "--text-column")
        if "sample" not in (places := self.places(header)):
            raise InputError(
                f"none of its columns ({table.listed(header)}) is called text: name the one that "
                "holds the texts with --text-column"
            )
        return places["sample"]

    def _texts(self) -> list[str]:
        return [table.plain_heading(self.usual), *_TEXTS] if self.usual else _TEXTS


def _refuse_rivals(header: list[str], known: Any, taken: str | None, flag: str) -> None:
    """Only the first of the known headings is sure to beat another one."""
    rivals = [h for h in header if table.plain_heading(h) in known and h != taken]
    if rivals[1:] and known[0] not in map(table.plain_heading, rivals):
        raise InputError(f"any of its columns {table.listed(rivals)} could be meant: give {flag}")


def labelled_rows(source: object, found: Table, columns: Columns) -> list[Row]:
    """The rows that have a label, with clean labels."""
    (header, records), revision = found, SampleFormat.revision
    text = columns.text_place(header)
    if not columns.label:
        _refuse_rivals(header, _LABELS, columns.text, "--label-column")
    # The column of texts is nothing else, whatever its heading.
    places = columns.places([*header[:text], "", *header[text + 1 :]]) | {"sample": text}
    if columns.label and "label" not in places:
        raise table.NoLabels(
            f"--label-column {columns.label} must name one of its columns beside the texts, which "
            f"are {table.listed(header)}"
        )
    rows = table.rows_of(source, header, records, places, columns.label, revision)
    if several := next((row for row in rows if isinstance(row.label, _Several)), None):
        raise InputError(
            f"line {several.line} has the labels {several.label:.80}, but a text needs exactly one"
        )
    if several := next((row for row in rows if isinstance(row.sample, _Several)), None):
        raise InputError(f"line {several.line} has {several.sample:.80} in place of a text")
    *others, last = rows
    if last.sample.lower() in _TOTALS and others and all(r.label != last.label for r in others):
        notify(f"line {last.line} of {source} is taken for a total, and is not used")
        rows = others
    return table.with_clean_labels(source, rows, revision)


def read(file: Path, columns: Columns) -> Table:
    """The table in a file. An error does not name the file."""
    limits.check("bytes", file.stat().st_size, limits.MANIFEST_BYTES)
    if not (text := read_text(file)).strip():
        raise InputError("it is empty")
    if file.suffix.lower() in JSON_SUFFIXES:
        return of_objects(_json_lines(text))
    if (found := _find_header(text, columns)) is None:
        first = next(line for line in io.StringIO(text, None) if line.strip()).strip()
        raise InputError(
            f"it needs a header row with the column {columns.text or 'text'}, but begins with "
            f"{first[:80]!r}. Add one such as text,label, or name the columns with --text-column "
            "and --label-column"
        )
    with _long_cells():
        return _separated(text, *found, columns)


def holds_texts(file: Path) -> bool:
    """Whether a file is a table with a column of texts, and no manifest of images."""
    if file.suffix.lower() in JSON_SUFFIXES:
        return True
    limits.check("bytes", file.stat().st_size, limits.MANIFEST_BYTES)
    if (found := _find_header(text := read_text(file), Columns())) is None:
        return False
    rows = [line for number, line, cells in table.top_lines(text, found[0]) if number > found[1]]
    images = sum(manifest.PATHS.is_in(row, found[0]) for row in rows)
    if "sample" in manifest.PATHS.places(found[2]):
        return bool(rows) and not images
    return 2 * images <= sum(bool(row.strip()) for row in rows)


def _find_header(text: str, columns: Columns) -> tuple[str, int, list[str]] | None:
    """The separator, line and cells of the top row that has the most of the known headings."""
    rows = [
        (len(places), len(cells) > 1, -number, separator, cells)
        for separator in _SEPARATORS
        for number, _, cells in table.top_lines(text, separator)
        if "sample" in (places := columns.places(cells))
    ]
    if not rows:
        return None
    *_, number, separator, cells = max(rows, key=lambda row: row[:3])
    return separator, -number, cells


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    usual = csv.field_size_limit(limits.MANIFEST_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _separated(
    text: str, separator: str, first_line: int, top: list[str], columns: Columns
) -> Table:
    """Refuses a file in which a stray quote or a misplaced header would lose rows."""
    lines = list(io.StringIO(text, None))
    rows = {n: line for n, line in enumerate(lines, 1) if n >= first_line and line.strip()}
    # Such files are often written without any quoting, so a quote may just be a part of a text.
    if separator == "\t" and all(0 < line.count("\t") == len(top) - 1 for line in rows.values()):
        found = [
            (number, [line], _strictly([line], separator) or line.split(separator))
            for number, line in rows.items()
        ]
    else:
        found = list(table.parsed(text, separator, first_line))
    header, records = table.below_header(
        {number: [cleaned(cell) for cell in cells] for number, _, cells in found}, columns.places
    )
    place = columns.places(header).get("label")
    labels = set() if place is None else {cells[place] for cells in records.values()} - {""}

    def is_row(line: str) -> bool:
        cells = [cell.strip() for cell in line.split(separator)]
        return place is not None and len(cells) == len(header) and cells[place] in labels

    for number, own, _ in found:
        if own[1:] and (not _strictly(own, separator) or all(map(is_row, filter(str.strip, own)))):
            raise table.unclosed_quote(number)
    if above := [
        n for n, line in enumerate(lines[: first_line - 1], 1) if is_row(line.replace('"', ""))
    ]:
        raise InputError(
            f"line {above[0]} has a text, but lies above the header in line {first_line}: move "
            "the header to the top"
        )
    return Table(header, records)


def _strictly(lines: list[str], separator: str) -> list[str] | None:
    """The cells of one row, or None if its quotes do not enclose whole cells."""
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _json_lines(text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, None), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            found = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            found = f" ({getattr(error, 'msg', error)})"
            is_whole = line in ("[", "{")
        else:
            is_whole = isinstance(found, list)
            found = found if isinstance(found, dict) else ""
        if isinstance(found, str):
            raise InputError(
                f"line {number} is no JSON object{'' if is_whole else found}: each line must be "
                'one, such as {"text": "Where is my card?", "label": "card"}'
            )
        yield number, found


class _Several(str):
    """A cell that held a list or an object."""


def of_objects(objects: Iterable[tuple[int, Mapping[Any, Any]]]) -> Table:
    """The table of numbered rows that each map headings to values."""
    rows, keys = dict(objects), dict[Any, None]()
    for row in rows.values():
        keys |= dict.fromkeys(row)
    limits.check("columns", len(keys), _MOST_KEYS)
    records = {line: [_cell(row.get(key)) for key in keys] for line, row in rows.items()}
    if not (records := {line: cells for line, cells in records.items() if any(cells)}):
        raise InputError("it has no rows")
    return Table(list(map(_cell, keys)), records)


def _cell(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | tuple | Mapping):
        return _Several(cleaned(reprlib.repr(value)))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if is_missing(value) else cleaned(str(value))
