"""A text file with one image path and its label on each line, and no header."""

import csv
import io
import re
from collections.abc import Iterator

from cltrain.data.images import SUFFIXES
from cltrain.data.parts import PARTS
from cltrain.errors import InputError

_SUFFIX = "|".join(map(re.escape, sorted(SUFFIXES)))
IMAGE_NAME = re.compile(rf"(?:{_SUFFIX})(?![\w./\\])", re.IGNORECASE)
"""Finds the end of an image file's name in a line of text."""


def rows(text: str) -> Iterator[tuple[int, str, str]]:
    """Yields each line's number, path and label. Either may hold spaces.

    Empty lines, comments that start with #, and a title above the first image are skipped.
    """
    started = False
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        line = line.strip()
        found = IMAGE_NAME.search(line)
        if not line.strip(",;|") or re.match(r"#(\s|$)", line) or not (found or started):
            continue
        if found is None:
            raise InputError(f"line {number} names no image file")
        started = True
        path, rest = line[: found.end()], line[found.end() :]
        if path[0] in "\"'" and rest.startswith(path[0]):
            path, rest = path[1:], rest[1:]
        yield number, path, _label(number, rest.lstrip(" \xa0"))


def _label(number: int, rest: str) -> str:
    separator = rest[0] if rest.startswith((",", ";", "\t", "|")) else "\t"
    cells = next(csv.reader([rest], delimiter=separator, skipinitialspace=True), [])
    label, *others = [cell.strip() for cell in cells if cell.strip()] or [""]
    words = label.split()
    is_row = words[1:] and ((words[0].isdigit() and words[1].isdigit()) or words[-1] in PARTS)
    if others or (is_row and not rest.startswith((separator, '"'))):
        raise InputError(
            f"line {number} has more than a path and a label, so the file needs a header row that "
            "names its columns, such as path,label,split. A label with spaces may be put in quotes"
        )
    return label
