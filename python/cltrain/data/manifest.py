"""A table of image paths and labels, and maybe tasks and splits, as a spreadsheet saves it."""

import csv
import io
import itertools
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from cltrain.config import limits
from cltrain.data.listing import PARTS, Entry, Listing, as_label
from cltrain.errors import InputError, Notice

SUFFIXES = (".csv", ".tsv", ".txt")
# For each column its headings, the best first, in lower case and without spaces or signs.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category", "target"),
    "task": ("task", "taskid"),
    "split": ("split", "set", "subset"),
}
_LINES_ABOVE = 50
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]


class Row(NamedTuple):
    """One row of a manifest: its line number, and its cells by column."""

    line: int
    cells: dict[str, str]


def read(file: Path, images: Path | None = None) -> Listing:
    """Reads a manifest. A relative path starts at `images`, or else at the manifest's folder."""
    try:
        rows = list(_rows(file))
        entries = [_entry(row, images or file.parent) for row in rows]
        if not entries:
            raise InputError("it has no rows below its header")
        _check_spellings(rows, entries)
        tasks = _tasks(rows, entries) if any(row.cells.get("task") for row in rows) else None
    except (InputError, csv.Error) as error:
        raise InputError(f"{file}: {error}") from None
    return Listing(entries, tasks=tasks)


def _rows(file: Path) -> Iterator[Row]:
    if not (size := file.stat().st_size):
        raise InputError("it is empty")
    limits.check("bytes", size, limits.MANIFEST_BYTES)
    reader, header = _below_header(_text(file))
    places = _places(header)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or _places(cells) == places:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"line {reader.line_num} has more cells than the header: put quotes around a cell "
                "that holds the separator"
            )
        named = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
        yield Row(reader.line_num, named)


def _text(file: Path) -> str:
    # Every encoding that can decode the file is kept, and Unicode wins. A choice by likelihood
    # would take some valid UTF-8 for Windows-1252.
    readings = charset_normalizer.from_bytes(
        file.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise InputError("it is no text in a known encoding: save it as CSV UTF-8")
    reading = min(readings, key=lambda match: _ENCODINGS.index(match.encoding))
    if reading.encoding == "cp1252":
        message = f"{file} is read as Windows-1252: if names look wrong, save it as CSV UTF-8"
        warnings.warn(message, Notice, stacklevel=2)
    return str(reading)


def _below_header(text: str) -> tuple["csv._reader", list[str]]:  # type: ignore[name-defined]
    for separator in ",;\t|":
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for cells in itertools.islice(reader, _LINES_ABOVE):
            if {"path", "label"} <= _places(cells).keys():
                return reader, cells
    raise InputError(
        "it needs a header row with the columns path and label, and maybe task and split"
    )


def _places(cells: list[str]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    found = {name: [h for h in known if h in plain] for name, known in _HEADINGS.items()}
    if found["path"] and found["label"]:
        for heading in (h[0] for h in found.values() if h and plain.count(h[0]) > 1):
            raise InputError(f"its header has two columns called {heading}")
    return {name: plain.index(headings[0]) for name, headings in found.items() if headings}


def _entry(row: Row, folder: Path) -> Entry:
    for name in ("path", "label"):
        if not row.cells[name]:
            raise InputError(f"line {row.line} has no {name}")
    if (part := PARTS.get(row.cells.get("split", "train").lower())) is None:
        raise InputError(
            f"line {row.line} has the split {row.cells['split']!r}, which is none of train, test "
            "and validation"
        )
    given = row.cells["path"]
    spellings = (
        os.path.join(folder, os.path.expanduser(unicodedata.normalize(form, spelling)))
        for spelling in (given, given.replace("\\", "/"))
        for form in ("NFC", "NFD")
    )
    if (path := next(filter(os.path.isfile, spellings), None)) is None:
        raise InputError(f"line {row.line} names {given}, which is no file in {folder}")
    return Entry(path, _whole(as_label(row.cells["label"])), part)


def _whole(text: str) -> str:
    """A spreadsheet may write 3 as 3.0 or 3,00."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def _check_spellings(rows: list[Row], entries: list[Entry]) -> None:
    """Refuses labels that differ only in case, except single letters, where A and a may differ."""
    first: dict[str, tuple[str, int]] = {}
    for row, (_, label, _) in zip(rows, entries, strict=True):
        spelling, line = first.setdefault(
            label.casefold() if label[1:] else label, (label, row.line)
        )
        if spelling != label:
            raise InputError(
                f"line {line} has the label {spelling} and line {row.line} has {label}: spell them "
                "alike, or apart by more than their case"
            )


def _tasks(rows: list[Row], entries: list[Entry]) -> list[list[str]]:
    """Each task's labels. Numbered tasks go by their numbers, and named ones as they appear."""
    of_label: dict[str, tuple[str, int]] = {}
    for row, entry in zip(rows, entries, strict=True):
        if task := _whole(row.cells["task"].casefold()):
            earlier, line = of_label.setdefault(entry.label, (task, row.line))
            if earlier != task:
                raise InputError(
                    f"the class {entry.label} is in task {earlier} in line {line}, and in task "
                    f"{task} in line {row.line}: a class belongs to one task"
                )
    for row, entry in zip(rows, entries, strict=True):
        if entry.label not in of_label:
            raise InputError(f"line {row.line} has no task, nor has any other of {entry.label}")
    tasks: dict[str, list[str]] = {}
    trained = {entry.label for entry in entries if entry.part == "train"}
    for label, (task, _) in of_label.items():
        if label in trained:
            tasks.setdefault(task, []).append(label)
    numbers = {task: re.fullmatch(r"(\D*)(\d{1,18})", task) for task in tasks}
    by_number = {task: int(found[2]) for task, found in numbers.items() if found}
    order = sorted(tasks, key=by_number.__getitem__) if len(by_number) == len(tasks) else tasks
    return [tasks[task] for task in order]
