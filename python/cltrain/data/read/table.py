"""A table of samples and labels, and maybe tasks and splits, as a spreadsheet saves it.

It may have any separator, a title above its header, and empty rows. A column's place is its index.
"""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cltrain.data.dataset import MISSING_LABELS, as_label, plain_spelling
from cltrain.data.read.split_names import SPLIT_NAMES, note_unused, split_in, suggests_split
from cltrain.errors import InputError, notify

# For each column its headings, the best first, in lower case and without spaces or signs.
HEADINGS: dict[str, tuple[str, ...]] = {
    "label": ("label", "class", "classname", "category", "target"),
    "task": ("task", "taskid"),
    "split": ("split", "set", "subset"),
}
_LIKELY_LABELS = re.compile(
    "labels|label(name|id)|classes|class(id|label)|category(id|name)|y|species|breed|diagnosis"
)
_LINES_ABOVE = 50
_WHOLE = re.compile(r"(-?\d+)(?:[.,]0{1,2})?")
# A spreadsheet's error, or a long number that it has rounded to a few digits.
_SPOILED = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)|\d([.,]\d+)?E\+\d+")
_PLACEHOLDERS = MISSING_LABELS | {"na", "null", "inf", "-", "?"}
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m")
_MARKS = {"": "0", "false": "0", "no": "0", "true": "1", "yes": "1"}

Records = dict[int, list[str]]
"""The cells of each row, by the number of its line."""


class SampleColumn(NamedTuple):
    """The column that holds the samples themselves, such as the paths of images."""

    headings: tuple[str, ...]
    ending: re.Pattern[str]
    """Finds the end of a sample, by which a row is told from a title or a header."""
    noun: str
    """What a message calls one sample."""

    def is_in(self, line: str, separator: str) -> bool:
        """Whether the line has several cells, of which one ends as a sample does."""
        cells = [cell.strip(' "\n') for cell in line.split(separator)]
        ends = (found.end() == len(cell) for cell in cells for found in self.ending.finditer(cell))
        return sum(map(bool, cells)) > 1 and any(ends)

    def places(self, header: list[str]) -> dict[str, int]:
        """The places of the columns sample, label, task and split, as far as a header has them."""
        return places_of(header, HEADINGS | {"sample": self.headings})


def places_of(header: list[str], wanted: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The place of each wanted column that has one of its headings, of which the first is best."""
    plain = list(map(plain_heading, header))
    found = {name: h for name, known in wanted.items() for h in known[::-1] if h in plain}
    repeated = [heading for heading in found.values() if plain.count(heading) > 1]
    if repeated and {"sample", "label"} <= found.keys():
        raise InputError(f"its header has two columns called {repeated[0]}")
    return {name: plain.index(heading) for name, heading in found.items()}


class Row(NamedTuple):
    """One sample of a table. `split` is empty if the table does not give it."""

    line: int
    sample: str
    label: str
    split: str = ""
    task: str = ""


class NoLabels(InputError):
    """The table has no column of labels, or none in its rows."""


def read(
    file: Path, text: str, column: SampleColumn, label_column: str | None, revision: int
) -> list[Row] | None:
    """The rows below the header of a file's text, or None if it has no header."""
    if (found := _find_header(text, column, revision > 2 or bool(label_column))) is None:
        return None
    separator, first_line, sample_place = found
    lines = {}
    for line, _, cells in parsed(text, separator, first_line):
        later_lines = (later for cell in cells for later in cell.split("\n")[1:])
        if any(column.is_in(later, separator) for later in later_lines):
            raise unclosed_quote(line)
        lines[line] = cells
    header, records = below_header(lines, column.places)
    places = column.places(header) | {"sample": sample_place}
    return rows_of(file, header, records, places, label_column, revision)


def rows_of(
    file: object,
    header: list[str],
    records: Records,
    places: dict[str, int],
    label_column: str | None,
    revision: int,
) -> list[Row]:
    """Each record's sample, label, split and task. `places` are those that the headings tell."""
    if label_column:
        label = place_of(label_column, header, "--label-column")
        places = {name: p for name, p in places.items() if p != label or name == "sample"}
        places["label"] = label
    columns = {name: [cells[p] for cells in records.values()] for name, p in places.items()}
    free = [place for place in range(len(header)) if place not in places.values()]
    if "label" not in columns:
        columns["label"], used = _labels_without_heading(header, records, free)
        free = [place for place in free if place not in used]
    blank = [""] * len(records)
    if "split" in columns:
        splits = list(map(_split_named, records, columns["split"]))
    else:
        others = [(header[place], [cells[place] for cells in records.values()]) for place in free]
        splits = _splits_without_heading(file, list(records), others, revision) or blank
    tasks = columns.get("task", blank)
    return list(map(Row, records, columns["sample"], columns["label"], splits, tasks))


def top_lines(text: str, separator: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yields the number, the text and the cells of each line that could be a header."""
    for number, line in enumerate(itertools.islice(io.StringIO(text, None), _LINES_ABOVE), 1):
        reader = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
        yield number, line, next(reader, [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(text: str, column: SampleColumn, any_pair: bool) -> tuple[str, int, int] | None:
    """The separator, the header's line, and the place of the samples.

    Without `any_pair`, as up to revision 2, a header of two unknown headings is a title.
    """
    for separator in ",;\t| ":
        first_sample = None
        for number, line, cells in top_lines(text, separator):
            places = column.places(cells)
            # With spaces, a sentence in a title could pass for a header.
            is_sentence = separator == " " and len(places) != len(cells)
            if {"sample", "label"} <= places.keys() and not is_sentence:
                if first_sample:
                    raise InputError(
                        f"line {first_sample} names {column.noun}, but lies above the header in "
                        f"line {number}: move the header to the top"
                    )
                return separator, number, places["sample"]
            if not first_sample and column.is_in(line, separator):
                first_sample = number
    # A header in the user's own words lies above the first sample, and has as many cells.
    for separator in ",;\t|":
        header_line, header = 0, list[str]()
        for number, line, cells in top_lines(text, separator):
            if samples := [p for p, cell in enumerate(cells) if column.ending.search(cell)]:
                goes_on = line.count('"') % 2 and len(cells) < len(header)  # in a quoted cell
                fits = (len(cells) == len(header) or goes_on) and _filled(header) > 1
                if fits and (any_pair or len(header) > 2):
                    return separator, header_line, column.places(header).get("sample", samples[0])
                break
            # A row of units may lie below the header. It has gaps, or lacks the samples' heading.
            is_units = "sample" in column.places(header) and "sample" not in column.places(cells)
            is_units |= len(cells) == len(header) and _filled(cells) < min(2, _filled(header))
            if _filled(cells) and not (is_units or re.match(r"#\s", line)):
                header_line, header = number, cells
    return None


def parsed(
    text: str, separator: str, first_line: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each row from that line on: the number of its first line, its lines and its cells."""
    lines = list(itertools.islice(io.StringIO(text, None), first_line - 1, None))
    reader, done = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield first_line + done, lines[done : reader.line_num], cells
            done = reader.line_num
    except csv.Error:  # With these settings, only a cell that is too long raises it.
        raise unclosed_quote(first_line + done) from None


def unclosed_quote(line: int) -> InputError:
    return InputError(
        f"line {line} opens a quote that it does not close, so the rows below it would be lost: "
        "close the quote or remove it"
    )


def below_header(
    rows: Records, places_in: Callable[[list[str]], dict[str, int]]
) -> tuple[list[str], Records]:
    """The first row and those below it, without empty rows and repeats of the header."""
    found = {line: [cell.strip() for cell in cells] for line, cells in rows.items()}
    header, records = found.pop(min(found)), {}
    places = places_in(header)
    for line, cells in found.items():
        is_header = cells == header or (len(places) > 1 and places_in(cells) == places)
        if is_header or not any(cells):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header: put quotes around a cell that holds "
                "the separator"
            )
        records[line] = cells + [""] * (len(header) - len(cells))
    if not records:
        raise InputError("it has no rows below its header")
    return header, records


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def listed(header: Sequence[str]) -> str:
    return ", ".join(filter(None, header[:20]))


def place_of(heading: str, header: Sequence[str], flag: str) -> int:
    """The place of the column that a flag names."""
    for spelling in (str.strip, plain_heading):
        places = [place for place, cell in enumerate(header) if spelling(cell) == spelling(heading)]
        if len(places) == 1:
            return places[0]
    raise InputError(
        f"{flag} {heading} must name exactly one of its columns, which are {listed(header)}"
    )


def _mark(cell: str) -> bool | None:
    """Whether the cell holds 1 or 0, however it is written, or None if it holds neither."""
    try:
        return {0.0: False, 1.0: True}.get(float(_MARKS.get(cell.lower(), cell).replace(",", ".")))
    except ValueError:
        return None


def _labels_without_heading(
    header: Sequence[str], records: Records, free: list[int]
) -> tuple[list[str], list[int]]:
    """Each row's label, from a likely column or from one-hot columns, and those columns' places."""
    likely = [place for place in free if _LIKELY_LABELS.fullmatch(plain_heading(header[place]))]
    if len(likely) == 1:
        return [cells[likely[0]] for cells in records.values()], likely
    marks = {place: [_mark(cells[place]) for cells in records.values()] for place in free}
    switches = [
        p for p in free if plain_heading(header[p]) and 2 * marks[p].count(None) < len(records)
    ]

    def ones_without(left_out: int | None) -> dict[int, list[int]]:
        places = [place for place in switches if place != left_out]
        return {line: [p for p in places if marks[p][row]] for row, line in enumerate(records)}

    def odd_lines(ones: dict[int, list[int]]) -> list[int]:
        return [line for line, places in ones.items() if len(places) != 1]

    # A column such as is_valid holds 0 and 1 too, but a class may be called train.
    doubtful = [place for place in switches if suggests_split(header[place])]
    ones = min(map(ones_without, [None, *doubtful]), key=lambda ones: len(odd_lines(ones)))
    odd = odd_lines(ones)
    if len(switches) < 2 or 2 * len(odd) > len(records):
        raise NoLabels(
            f"none of its columns ({listed(header)}) is called label: name the one that holds the "
            "classes with --label-column, or give each class a column with 1 in its rows"
        )
    if odd:
        names = listed([header[place] for place in ones[odd[0]]]) or "no class"
        raise InputError(f"line {odd[0]} marks {names}, but a sample needs exactly one class")
    used = [places[0] for places in ones.values()]
    for place in sorted(set(used)):
        if None in marks[place]:
            line = list(records)[marks[place].index(None)]
            raise InputError(f"line {line} has {records[line][place]} where 0 or 1 belongs")
    return [header[place] for place in used], sorted(set(used))


def _split_named(line: int, cell: str) -> str:
    if cell.lower() not in SPLIT_NAMES:
        raise InputError(
            f"line {line} has the split {cell!r}, which is none of train, test and validation"
        )
    return SPLIT_NAMES[cell.lower()]


def _splits_without_heading(
    file: object, lines: list[int], columns: list[tuple[str, list[str]]], revision: int
) -> list[str] | None:
    """Each row's split, from a column of the words train and test, or from ones like is_valid."""
    worded, marked, suspects = [], dict[str, list[bool | None]](), []
    for heading, cells in columns:
        names = {cell: split_in(cell) or "" for cell in set(cells)}
        if all(names.values()) and len(set(names.values())) > 1:
            worded.append([names[cell] for cell in cells])
        elif not suggests_split(heading):
            continue
        elif (name := split_in(heading)) and set(map(_mark, names)) >= {False, True}:
            marked[name] = marks = list(map(_mark, cells))
            if revision > 3 and 0 < 2 * marks.count(None) < len(marks):
                row = marks.index(None)
                raise InputError(f"line {lines[row]} has {cells[row]} where 0 or 1 belongs")
        suspects.append(heading)
    splits = worded[0] if len(worded) == 1 and not marked else []
    if marked and not worded:
        rest = "test" if "train" in marked else "train"
        ones = [list(itertools.compress(marked, row)) for row in zip(*marked.values(), strict=True)]
        splits = [names[0] if names else rest for names in ones]
        # If it is true of most rows, is_valid more likely says that a sample is sound.
        is_unclear = max(map(len, ones)) > 1 or any(None in marks for marks in marked.values())
        if is_unclear or 2 * splits.count("train") < len(splits):
            splits = []
    # A fold, or one of several splits, is not chosen on a guess.
    if revision > 3 and "train" in splits and len(suspects) == len(worded) + len(marked):
        notify(f"the split of {file} is taken from the column {' and '.join(suspects)}")
        return splits
    for heading in suspects:
        remedy = "call it split, and fill it with train and test"
        note_unused(f"the column {heading} of {file}", remedy)
    return None


def with_clean_labels(file: object, rows: list[Row], revision: int) -> list[Row]:
    """The rows that have a label. If all are whole numbers, 3.0 and 3,00 are ways to write 3."""
    rows = [row._replace(label=as_label(row.label)) for row in rows]
    if revision > 1:
        labels = (re.sub(r"\s", " ", _INVISIBLE.sub("", row.label)).strip() for row in rows)
        rows = [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]
    missing = MISSING_LABELS if revision > 3 else {""}
    if lines := [row.line for row in rows if row.label.lower() in missing]:
        if revision <= 3 or len(lines) == len(rows):
            raise NoLabels(f"line {lines[0]} has no label")
        notify(f"{len(lines)} rows of {file} have no label and are not used, from line {lines[0]}")
        rows = [row for row in rows if row.label.lower() not in missing]
    if revision > 1:
        for row in rows:
            if _SPOILED.fullmatch(row.label):
                raise InputError(
                    f"line {row.line} has the label {row.label}, which a spreadsheet wrote in "
                    "place of the real one: format the column as text, and enter the label again"
                )
        _note_slips(file, "label", "a class", {row.label: row.line for row in rows[::-1]})
    are_numbers = revision > 1 and all(_WHOLE.fullmatch(row.label) for row in rows)
    if are_numbers:
        remedy = "write them alike if they are one class, and otherwise give them names"
        _refuse_spellings(rows, _whole, remedy)
    if are_numbers or revision == 1:
        rows = [row._replace(label=_whole(row.label)) for row in rows]
    remedy = "spell them alike, or apart by more than their case and spaces"
    _refuse_spellings(rows, plain_spelling, remedy)
    if revision > 3:
        _refuse_spellings(rows, lambda label: re.sub(r"(?<=\w\w)\.$", "", label), "drop the period")
    return rows


def _whole(text: str) -> str:
    return found[1] if (found := _WHOLE.fullmatch(text)) else text


def _refuse_spellings(rows: list[Row], plain: Callable[[str], str], remedy: str) -> None:
    """Refuses two labels that differ, but have the same `plain` spelling."""
    firsts: dict[str, Row] = {}
    for row in rows:
        if (first := firsts.setdefault(plain(row.label), row)).label != row.label:
            raise InputError(
                f"line {first.line} has the label {first.label} and line {row.line} has "
                f"{row.label}: {remedy}"
            )


def _note_slips(file: object, column: str, result: str, lines: dict[str, int]) -> None:
    """Names a value that looks like a missing one, or is the only word among numbers."""
    words = [value for value in lines if not re.fullmatch(r"-?[\d., ]*", value)]
    for word in words:
        is_placeholder = word.lower() in _PLACEHOLDERS or _SPOILED.fullmatch(word)
        if is_placeholder or (len(words) == 1 and len(lines) > 2):
            notify(
                f"line {lines[word]} of {file} has the {column} {word}, which becomes {result}. "
                f"If it is a slip or marks a missing {column}, correct or empty its cells"
            )


def with_tasks(
    file: object, rows: list[Row], revision: int
) -> tuple[list[Row], dict[str, list[str]]]:
    """The rows, each with its task, and each task's labels. Without tasks, these are empty.

    Numbered tasks go by their numbers, and named ones as they appear. A row without a task belongs
    to the one that its class has.
    """
    if revision > 3:
        rows = [
            row._replace(task="") if row.task.lower() in MISSING_LABELS else row for row in rows
        ]
    if not (given := {row.task: row.line for row in rows[::-1] if row.task}):
        return rows, {}
    _note_slips(file, "task", "a task of its own", given)
    rows = [r._replace(task=_whole(unicodedata.normalize("NFKC", r.task).casefold())) for r in rows]
    lines: dict[str, dict[str, int]] = {}
    homes: dict[str, set[str]] = {row.label: set() for row in rows}
    for row in rows:
        if row.task:
            lines.setdefault(row.task, {}).setdefault(row.label, row.line)
            homes[row.label].add(row.task)
    for row in rows:
        if not row.task and not homes[row.label]:
            raise InputError(f"line {row.line} has no task, nor has any other of {row.label}")
        if not row.task and len(homes[row.label]) > 1:
            raise InputError(f"line {row.line} has no task, and its class {row.label} has several")
    rows = [row._replace(task=row.task or min(homes[row.label])) for row in rows]
    numbers = {task: re.fullmatch(r"(\D*)(\d{1,18})", task) for task in lines}
    by_number = {task: int(found[2]) for task, found in numbers.items() if found}
    order = sorted(lines, key=by_number.__getitem__) if len(by_number) == len(lines) else lines
    trained = {(row.label, row.task) for row in rows if row.split in ("", "train")}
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
    return rows, tasks
