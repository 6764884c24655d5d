"""Finding the labels of a manifest whose header has no column called label, or the like."""

import re
from collections.abc import Mapping, Sequence

from cltrain.data import parts
from cltrain.errors import InputError

_LIKELY = frozenset(
    "labels labelname labelid classes classid classlabel categoryid categoryname y species breed "  # noqa: SIM905
    "diagnosis".split()
)

Table = Mapping[int, Sequence[str]]
"""The cells of each row, by its line's number."""


def plain(heading: str) -> str:
    """The heading in lower case, and without spaces or signs."""
    return re.sub(r"[\W_]", "", heading).lower()


def place_of(heading: str, header: Sequence[str]) -> int:
    """The place of the column that --label-column names."""
    places = [n for n, cell in enumerate(header) if cell.strip() == heading.strip()]
    places = places or [n for n, cell in enumerate(header) if plain(cell) == plain(heading)]
    if len(places) != 1:
        raise InputError(
            f"--label-column {heading} must name exactly one of its columns, which are "
            f"{_listed(header)}"
        )
    return places[0]


def labels(header: Sequence[str], table: Table, free: list[int]) -> tuple[list[str], list[int]]:
    """Each row's label, and the columns that hold them. `free` are those of no other use."""
    if len(likely := [place for place in free if plain(header[place]) in _LIKELY]) == 1:
        return [cells[likely[0]] for cells in table.values()], likely
    marks = {place: [_mark(cells[place]) for cells in table.values()] for place in free}
    switches = [p for p in free if plain(header[p]) and 2 * marks[p].count(None) < len(table)]
    # A column such as is_valid holds 0 and 1 too, but a class may be called train.
    options = [switches] + [
        [place for place in switches if place != left_out]
        for left_out in switches
        if parts.suggests_split(header[left_out])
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
