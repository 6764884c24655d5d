"""A manifest: a table of image paths and labels, or a list of them without a header."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cltrain.data.convert import images
from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.read import table
from cltrain.data.read.image_list import ImageList
from cltrain.data.read.sample_list import Entry
from cltrain.data.read.split_names import SPLIT_NAMES, counterparts, note_unused, split_in
from cltrain.data.read.table import Row
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.text import read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")
_IMAGE_SUFFIX = "|".join(map(re.escape, sorted(images.SUFFIXES)))
PATHS = table.SampleColumn(
    headings=("path", "filepath", "imagepath", "filename", "file", "image"),
    ending=re.compile(rf"(?:{_IMAGE_SUFFIX})(?![\w./\\])", re.IGNORECASE),
    noun="an image",
)


def read(
    file: Path,
    folder: Path | None = None,
    revision: int = SampleFormat.revision,
    label_column: str | None = None,
) -> ImageList:
    """Reads a manifest. A relative path starts at `folder`, or else at the manifest's own."""
    try:
        if not (size := file.stat().st_size):
            raise InputError("it is empty")
        limits.check("bytes", size, limits.MANIFEST_BYTES)
        text = read_text(file)
        if (rows := table.read(file, text, PATHS, label_column, revision)) is None:
            if label_column:
                raise InputError("--label-column needs a header row that names the columns")
            rows = list(_rows_without_header(text))
            if not any(row.label for row in rows):
                raise InputError(
                    "it needs a header row with the columns path and label, and maybe task and "
                    "split, or else an image's path and its label on each line. For a table of "
                    "texts, name their column with --text-column"
                )
        paths = {row.line: _located(row, folder or file.parent) for row in rows}
        rows = table.with_clean_labels(file, rows, revision)
        rows, tasks = table.with_tasks(file, rows, revision)
    except (InputError, csv.Error) as error:
        raise InputError(f"{file}: {error}") from None
    entries = [Entry(paths[row.line], row.label, row.split or "train", row.task) for row in rows]
    return ImageList(entries, tasks=tasks)


def read_with_split(file: Path, revision: int, label_column: str | None = None) -> ImageList:
    """Reads a manifest. If no column splits it, a test list beside it or its folders may."""
    listed = read(file, None, revision, label_column)
    if revision == 1 or any(entry.part != "train" for entry in listed.entries):
        return listed
    classes, scored = {entry.label for entry in listed.entries}, list[Entry]()
    for other in counterparts(file):
        try:
            if scored:
                raise InputError("another list is scored on")
            entries = read(other, None, revision, label_column).entries
            if not classes >= {entry.label for entry in entries}:
                raise InputError(f"it has classes that {file} lacks")
            scored = [entry._replace(part="test") for entry in entries]
        except InputError as error:
            note_unused(other, str(error))
    listed.entries = listed.entries + scored if scored else _by_folders(file, listed, revision)
    return listed


def _by_folders(file: Path, listed: ImageList, revision: int) -> list[Entry]:
    """The entries, split as their paths say if each lies in a folder such as train or test."""
    paths, entries = [Path(os.path.abspath(entry.path)) for entry in listed.entries], []
    shared = len(Path(os.path.commonpath(paths)).parts)
    for entry, path in zip(listed.entries, paths, strict=True):
        folders = (name for name in path.parts[shared:-1] if name != entry.label)
        entries.append(entry._replace(part=next(filter(None, map(split_in, folders)), "")))
    splits = {entry.part for entry in entries}
    if "train" not in splits or not splits - {"train", ""}:
        return listed.entries
    trained = {(entry.label, entry.task) for entry in entries if entry.part == "train"}
    if revision > 3 and "" not in splits and all((e.label, e.task) in trained for e in entries):
        notify(f"the split of {file} is taken from the folders in its paths")
        return entries
    note_unused(f"{file}, with paths in train and test folders,", "add a column called split")
    return listed.entries


def _located(row: Row, folder: Path) -> str:
    """The row's file, whichever way its accents and separators are written."""
    if not row.sample:
        raise InputError(f"line {row.line} has no path")
    for spelling in (row.sample, row.sample.replace("\\", "/")):
        for name in (unicodedata.normalize(kind, spelling) for kind in ("NFC", "NFD")):
            if os.path.isfile(path := os.path.join(folder, os.path.expanduser(name))):
                return path
    raise InputError(f"line {row.line} names {row.sample}, which is no file in {folder}")


def _rows_without_header(text: str) -> Iterator[Row]:
    """Yields each line's path and label. Either may hold spaces.

    Empty lines, comments that start with #, and a title above the first image are skipped.
    """
    started = False
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        line = line.strip()
        found = PATHS.ending.search(line)
        if not line.strip(",;|") or re.match(r"#(\s|$)", line) or not (found or started):
            continue
        if found is None:
            raise InputError(f"line {number} names no image file")
        started = True
        path, rest = line[: found.end()], line[found.end() :]
        if path[0] in "\"'" and rest.startswith(path[0]):
            path, rest = path[1:], rest[1:]
        yield Row(number, path, _label_after_path(number, rest.lstrip(" \xa0")))


def _label_after_path(number: int, rest: str) -> str:
    separator = rest[0] if rest.startswith((",", ";", "\t", "|")) else "\t"
    cells = next(csv.reader([rest], delimiter=separator, skipinitialspace=True), [])
    label, *others = [cell.strip() for cell in cells if cell.strip()] or [""]
    words = label.split()
    is_row = len(words) > 1 and ((words[0] + words[1]).isdigit() or words[-1] in SPLIT_NAMES)
    if others or (is_row and not rest.startswith((separator, '"'))):
        raise InputError(
            f"line {number} has more than a path and a label, so the file needs a header row that "
            "names its columns, such as path,label,split. A label with spaces may be put in quotes"
        )
    return label
