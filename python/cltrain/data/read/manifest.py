"""A table of image paths and labels, and maybe tasks and splits, as a spreadsheet saves it."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cltrain.data.convert.sample_format import Form
from cltrain.data.dataset import plain_spelling
from cltrain.data.read import image_list
from cltrain.data.read.image_list import IMAGE_NAME, Entry, Listing, as_label
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.text import read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")
# For each column its headings, the best first, in lower case and without spaces or signs.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category", "target"),
    "task": ("task", "taskid"),
    "split": ("split", "set", "subset"),
}
_LINES_ABOVE = 50
_WHOLE = re.compile(r"(-?\d+)(?:[.,]0{1,2})?")
# A spreadsheet's error, or a long number that it has rounded to a few digits.
_SPOILED = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)|\d([.,]\d+)?E\+\d+")
_MISSING = frozenset(["nan", "n/a", "na", "<na>", "null", "inf", "-", "?"])
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m")
_NEEDS_HEADER = (
    "it needs a header row with the columns path and label, and maybe task and split, or else an "
    "image's path and its label on each line"
)


class Row(NamedTuple):
    """One row of a manifest: its line number, and its cells by column."""

    line: int
    cells: dict[str, str]


def read_with_test_list(file: Path, revision: int, label_column: str | None = None) -> Listing:
    """Reads a manifest. If it is train.txt, the test.txt or val.txt beside it is the test part."""
    listing = read(file, revision=revision, label_column=label_column)
    if revision == 1 or any(entry.part != "train" for entry in listing.entries):
        return listing
    classes, is_split = {entry.label for entry in listing.entries}, False
    for other in image_list.counterparts(file):
        try:
            scored = [] if is_split else read(other, label_column=label_column).entries
        except InputError as error:
            image_list.note_unused(other, str(error))
            continue
        if is_split or not classes >= {entry.label for entry in scored}:
            reason = (
                "another list is scored on" if is_split else f"it has classes that {file} lacks"
            )
            image_list.note_unused(other, reason)
            continue
        listing.entries += [entry._replace(part="test") for entry in scored]
        is_split = True
    return listing


def read(
    file: Path,
    images: Path | None = None,
    revision: int = Form.revision,
    label_column: str | None = None,
) -> Listing:
    """Reads a manifest. A relative path starts at `images`, or else at the manifest's folder."""
    try:
        rows = _rows(file, label_column, revision)
        if not rows:
            raise InputError("it has no rows below its header")
        labels = _labels(file, rows, revision)
        entries = [
            _entry(row, label, images or file.parent)
            for row, label in zip(rows, labels, strict=True)
        ]
        _check_spellings(rows, entries)
        tasks = _tasks(rows, entries) if any(row.cells.get("task") for row in rows) else {}
    except (InputError, csv.Error) as error:
        raise InputError(f"{file}: {error}") from None
    _note_odd_tasks(file, rows, entries)
    if "split" not in rows[0].cells:
        folders = {name for row in rows for name in re.split(r"[/\\]", row.cells["path"])[:-1]}
        found = {part: name for name in sorted(folders) if (part := image_list.part_in(name))}
        if "train" in found and len(found) > 1:
            what = f"{file}, with paths in {' and '.join(found.values())},"
            image_list.note_unused(what, "add a column called split")
    return Listing(entries, tasks=tasks)


def _rows(file: Path, label_column: str | None, revision: int) -> list[Row]:
    if not (size := file.stat().st_size):
        raise InputError("it is empty")
    limits.check("bytes", size, limits.MANIFEST_BYTES)
    text = read_text(file)
    for separator in ",;\t| ":
        if (line := _header_line(text, separator)) is not None:
            return _below_header(file, text, separator, line, label_column)
    for separator in ",;\t|":
        if (found := _own_header(text, separator)) is not None:
            line, width, path = found
            # Up to revision 2, a header of two columns was skipped as a title.
            if revision > 2 or width > 2 or label_column:
                return _below_header(file, text, separator, line, label_column, path)
    if label_column:
        raise InputError("--label-column needs a header row that names the columns")
    listed = [Row(n, {"path": path, "label": label}) for n, path, label in image_list.rows(text)]
    if not any(row.cells["label"] for row in listed):
        raise InputError(_NEEDS_HEADER)
    return listed


def _header_line(text: str, separator: str) -> int | None:
    """The number of the header's line, if there is one with that separator."""
    image_line = None
    for number, line in enumerate(
        itertools.islice(io.StringIO(text, newline=None), _LINES_ABOVE), 1
    ):
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        places = _places(cells)
        # With spaces, a sentence in a title could pass for a header.
        if {"path", "label"} <= places.keys() and (separator != " " or len(places) == len(cells)):
            if image_line:
                raise InputError(
                    f"line {image_line} names an image, but lies above the header in line "
                    f"{number}: move the header to the top"
                )
            return number
        if not image_line and _is_row(line, separator):
            image_line = number
    return None


def _is_row(line: str, separator: str) -> bool:
    """Whether the line has several cells, of which one ends as an image file's name does."""
    cells = [cell.strip(' "\n') for cell in line.split(separator)]
    ends = (found.end() == len(cell) for cell in cells for found in IMAGE_NAME.finditer(cell))
    return sum(map(bool, cells)) > 1 and any(ends)


def _own_header(text: str, separator: str) -> tuple[int, int, int] | None:
    """For a header in the user's own words: its line, its width, and the place of the paths.

    It lies above the first image, and has as many cells.
    """
    above: tuple[int, list[str]] = 0, []
    for number, line in enumerate(
        itertools.islice(io.StringIO(text, newline=None), _LINES_ABOVE), 1
    ):
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        if paths := [place for place, cell in enumerate(cells) if IMAGE_NAME.search(cell)]:
            header = above[1]
            if len(header) != len(cells) or sum(bool(cell.strip()) for cell in header) < 2:
                return None
            return above[0], len(header), _places(header).get("path", paths[0])
        is_filled = any(cell.strip() for cell in cells) and not re.match(r"#\s", line)
        # A row of units may lie below a header that names its paths.
        if is_filled and ("path" in _places(cells) or "path" not in _places(above[1])):
            above = number, cells
    return None


def _below_header(
    file: Path,
    text: str,
    separator: str,
    header_line: int,
    label_column: str | None,
    path: int | None = None,
) -> list[Row]:
    lines = itertools.islice(io.StringIO(text, newline=None), header_line - 1, None)
    records = _records(lines, separator, header_line)
    named = _places(header := next(records)[1])
    places = named if path is None else named | {"path": path}
    if label_column:
        label = place_of(label_column, header)
        places = {name: p for name, p in places.items() if p != label or name == "path"}
        places["label"] = label
    table = {}
    for line, cells in records:
        cells = [cell.strip() for cell in cells]
        is_header = (
            _places(cells) == named if path is None else cells == list(map(str.strip, header))
        )
        if not any(cells) or is_header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header: put quotes around a cell that holds "
                "the separator"
            )
        table[line] = cells + [""] * (len(header) - len(cells))
    rows = [Row(n, {name: cells[p] for name, p in places.items()}) for n, cells in table.items()]
    free = [place for place in range(len(header)) if place not in places.values()]
    if "label" not in places:
        labels, used = _labels_without_heading(header, table, free)
        free = [place for place in free if place not in used]
        for row, found in zip(rows, labels, strict=True):
            row.cells["label"] = found
    for place in free if "split" not in places else ():
        split = {image_list.part_in(value) for value in {cells[place] for cells in table.values()}}
        if (len(split) > 1 and None not in split) or image_list.suggests_split(header[place]):
            remedy = "call it split, and fill it with train and test"
            image_list.note_unused(f"the column {header[place].strip()} of {file}", remedy)
    return rows


def _records(lines: Iterator[str], separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Yields each record with its line number. It refuses a stray quote that swallows rows."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), first
    try:
        for cells in reader:
            if any(_is_row(later, separator) for cell in cells for later in cell.split("\n")[1:]):
                raise csv.Error
            yield line, cells
            line = first + reader.line_num
    except csv.Error:  # With these settings, only a cell that is too long raises it otherwise.
        raise InputError(
            f"line {line} opens a quote that it does not close, so the rows below it would be "
            "lost: close the quote or remove it"
        ) from None


def _places(cells: list[str]) -> dict[str, int]:
    plain = list(map(_plain_heading, cells))
    found = {name: [h for h in known if h in plain] for name, known in _HEADINGS.items()}
    if found["path"] and found["label"]:
        for heading in (h[0] for h in found.values() if h and plain.count(h[0]) > 1):
            raise InputError(f"its header has two columns called {heading}")
    return {name: plain.index(headings[0]) for name, headings in found.items() if headings}


def _entry(row: Row, label: str, folder: Path) -> Entry:
    for name in ("path", "label"):
        if not row.cells[name]:
            raise InputError(f"line {row.line} has no {name}")
    if (part := image_list.PARTS.get(row.cells.get("split", "train").lower())) is None:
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
    task = _whole(unicodedata.normalize("NFKC", row.cells.get("task", "")).casefold())
    return Entry(path, label, part, task)


def _labels(file: Path, rows: list[Row], revision: int) -> list[str]:
    """The labels. If all are whole numbers, 3.0 and 3,00 are a spreadsheet's way to write 3."""
    labels = [as_label(row.cells["label"]) for row in rows]
    if revision == 1:
        return list(map(_whole, labels))
    labels = [re.sub(r"[\s\xa0]", " ", _INVISIBLE.sub("", label)).strip() for label in labels]
    lines = {label: row.line for row, label in zip(rows[::-1], labels[::-1], strict=True)}
    words = [label for label in lines if not re.fullmatch(r"-?[\d., ]*", label)]
    for label in words:
        if _SPOILED.fullmatch(label):
            raise InputError(
                f"line {lines[label]} has the label {label}, which a spreadsheet wrote in place of "
                "the real one: format the column as text, and enter the label again"
            )
        if label.lower() in _MISSING or (len(words) == 1 and len(lines) > 2):
            notify(
                f"line {lines[label]} of {file} has the label {label}, which becomes a class. If "
                "it is a slip or marks a missing label, correct or remove its rows"
            )
    if not all(map(_WHOLE.fullmatch, labels)):
        return labels
    first: dict[str, tuple[str, int]] = {}
    for row, label in zip(rows, labels, strict=True):
        spelling, line = first.setdefault(_whole(label), (label, row.line))
        if spelling != label:
            raise InputError(
                f"line {line} has the label {spelling} and line {row.line} has {label}: write them "
                "alike if they are one class, and otherwise give them names"
            )
    return list(map(_whole, labels))


def _whole(text: str) -> str:
    return found[1] if (found := _WHOLE.fullmatch(text)) else text


def _check_spellings(rows: list[Row], entries: list[Entry]) -> None:
    """Refuses labels that differ only in case or spaces, except single letters such as A and a."""
    first: dict[str, tuple[str, int]] = {}
    for row, (_, label, *_) in zip(rows, entries, strict=True):
        spelling, line = first.setdefault(plain_spelling(label), (label, row.line))
        if spelling != label:
            raise InputError(
                f"line {line} has the label {spelling} and line {row.line} has {label}: spell them "
                "alike, or apart by more than their case and spaces"
            )


def _note_odd_tasks(file: Path, rows: list[Row], entries: list[Entry]) -> None:
    """Names a task that looks like a missing value, or is the only word among numbers."""
    first = {entry.task: row for row, entry in zip(rows[::-1], entries[::-1], strict=True)}
    first.pop("", None)
    words = [task for task in first if not re.fullmatch(r"-?[\d.,]+", task)]
    for task in words:
        row = first[task]
        is_placeholder = task in _MISSING or _SPOILED.fullmatch(row.cells["task"])
        if is_placeholder or (len(words) == 1 and len(first) > 2):
            notify(
                f"line {row.line} of {file} has the task {row.cells['task']}, which becomes a task "
                "of its own. If it is a slip or marks a missing task, correct or empty its cells"
            )


def _tasks(rows: list[Row], entries: list[Entry]) -> dict[str, list[str]]:
    """Each task's labels. Numbered tasks go by their numbers, and named ones as they appear.

    A row without a task belongs to the one that its class has.
    """
    lines: dict[str, dict[str, int]] = {}
    homes: dict[str, set[str]] = {entry.label: set() for entry in entries}
    numbered = [(row.line, entry) for row, entry in zip(rows, entries, strict=True)]
    for line, entry in numbered:
        if entry.task:
            lines.setdefault(entry.task, {}).setdefault(entry.label, line)
            homes[entry.label].add(entry.task)
    for line, entry in numbered:
        if not entry.task and len(homes[entry.label]) != 1:
            if homes[entry.label]:
                raise InputError(
                    f"line {line} has no task, and its class {entry.label} has several"
                )
            raise InputError(f"line {line} has no task, nor has any other of {entry.label}")
    numbers = {task: re.fullmatch(r"(\D*)(\d{1,18})", task) for task in lines}
    by_number = {task: int(found[2]) for task, found in numbers.items() if found}
    order = sorted(lines, key=by_number.__getitem__) if len(by_number) == len(lines) else lines
    trained = {(e.label, e.task or min(homes[e.label])) for e in entries if e.part == "train"}
    classes, learned, tasks = {label for label, _ in trained}, set(), {}
    for task in order:
        for label, line in lines[task].items():
            if label in classes and label not in learned and (label, task) not in trained:
                raise InputError(
                    f"line {line} scores the class {label} in task {task}, before any task has "
                    "trained on it"
                )
            learned.add(label)
        if labels := [label for label in lines[task] if label in classes]:
            tasks[task] = labels
    return tasks


_LIKELY = frozenset(
    "labels labelname labelid classes classid classlabel categoryid categoryname y species breed "  # noqa: SIM905
    "diagnosis".split()
)

Table = Mapping[int, Sequence[str]]
"""The cells of each row, by its line's number."""


def _plain_heading(heading: str) -> str:
    """The heading in lower case, and without spaces or signs."""
    return re.sub(r"[\W_]", "", heading).lower()


def place_of(heading: str, header: Sequence[str]) -> int:
    """The place of the column that --label-column names."""
    places = [n for n, cell in enumerate(header) if cell.strip() == heading.strip()]
    places = places or [
        n for n, cell in enumerate(header) if _plain_heading(cell) == _plain_heading(heading)
    ]
    if len(places) != 1:
        raise InputError(
            f"--label-column {heading} must name exactly one of its columns, which are "
            f"{_listed(header)}"
        )
    return places[0]


def _labels_without_heading(
    header: Sequence[str], table: Table, free: list[int]
) -> tuple[list[str], list[int]]:
    """Each row's label, and the columns that hold them. `free` are those of no other use."""
    if len(likely := [place for place in free if _plain_heading(header[place]) in _LIKELY]) == 1:
        return [cells[likely[0]] for cells in table.values()], likely
    marks = {place: [_mark(cells[place]) for cells in table.values()] for place in free}
    switches = [
        p for p in free if _plain_heading(header[p]) and 2 * marks[p].count(None) < len(table)
    ]
    # A column such as is_valid holds 0 and 1 too, but a class may be called train.
    options = [switches] + [
        [place for place in switches if place != left_out]
        for left_out in switches
        if image_list.suggests_split(header[left_out])
    ]
    marked = min(
        (
            {line: [p for p in places if marks[p][row]] for row, line in enumerate(table)}
            for places in options
        ),
        key=lambda rows: sum(len(ones) != 1 for ones in rows.values()),
    )
    odd = [line for line, ones in marked.items() if len(ones) != 1]
    if len(switches) < 2 or 2 * len(odd) > len(table):
        raise InputError(
            f"none of its columns ({_listed(header)}) is called label: name the one that holds the "
            "classes with --label-column, or give each class a column with 1 in its rows"
        )
    if odd:
        names = _listed([header[place] for place in marked[odd[0]]]) or "no class"
        raise InputError(f"line {odd[0]} marks {names}, but an image needs exactly one class")
    for place in sorted({ones[0] for ones in marked.values()}):
        if None in marks[place]:
            line = list(table)[marks[place].index(None)]
            raise InputError(f"line {line} has {table[line][place]} where 0 or 1 belongs")
    used = [ones[0] for ones in marked.values()]
    return [header[place].strip() for place in used], sorted(set(used))


def _mark(cell: str) -> bool | None:
    """Whether the cell holds 1 or 0, however it is written, or None if it holds neither."""
    text = {"": "0", "false": "0", "true": "1"}.get(cell.lower(), cell)
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None


def _listed(header: Sequence[str]) -> str:
    return ", ".join(cell.strip() for cell in header[:20] if cell.strip())
