"""Texts from Python: lists, a pandas DataFrame, or a `Dataset` of Hugging Face or of torch."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

from cltrain.data.dataset import KEYS, usual_names
from cltrain.data.read import table
from cltrain.data.read.sample_list import Entry
from cltrain.data.read.split_names import note_unused, split_in
from cltrain.data.read.texts import files, tables
from cltrain.data.read.texts.tables import Columns
from cltrain.errors import InputError

_FORMS = (
    "texts are given as (texts, labels), as (x_train, y_train, x_test, y_test), as a DataFrame or "
    "a Dataset, or as a pair or a dict of those for train and test"
)
_PARTS = "train", "test"
_GLANCED = 20


def hold_texts(given: Any) -> bool:
    """Whether the first rows have texts, and no images beside them."""
    rows = list(itertools.islice(_rows(next(iter(_parts(given).values()))), _GLANCED))
    header = [str(key) for key in rows[0]]
    if "sample" not in (places := Columns().places(header)):
        return False
    if any(getattr(value, "ndim", 0) or hasattr(value, "getpixel") for value in rows[0].values()):
        return False
    return any(isinstance(row[[*row][places["sample"]]], str) for row in rows)


def read(given: Any, columns: Columns) -> tuple[list[Entry], files.Tasks, dict[str, str]]:
    """The entries, the tasks, and the class name for each label that is only a number."""
    parts, names = {}, dict[str, str]()
    for part, source in _parts(given).items():
        where = f"the {part} data" if part else "the data"
        own = Columns() if isinstance(source, _Lists) else columns
        try:
            with files.naming(where):
                found = tables.of_objects(enumerate(_checked(_rows(source)), 1))
                listed = _class_names(source, found, own)
                rows = tables.labelled_rows(where, found, own)
        except table.NoLabels:
            if part in ("", "train"):
                raise
            note_unused(where, "it has no labels")
            continue
        if listed and (names := names or listed) != listed:
            raise InputError(f"{where} lists other classes than the train data")
        parts[where] = [row._replace(split=part or row.split) for row in rows]
    return *files.entries_of("the data", parts), names


class _Lists:
    """Texts and their labels, side by side."""

    def __init__(self, texts: Any, labels: Any, classes: Any = None) -> None:
        self.texts, self.labels, self.classes = texts, labels, classes

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if isinstance(self.texts, str) or len(self.texts) != len(self.labels):
            raise InputError("there must be a list of texts, and one label for each")
        return zip(self.texts, self.labels, strict=True)


def _is_table(given: Any) -> bool:
    """Whether it has rows of a text and a label, and is not just one column."""
    if isinstance(given, Mapping | data.Dataset):
        return True
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], Mapping | list | tuple)
    return hasattr(given, "columns") or hasattr(given, "column_names")


def _parts(given: Any) -> dict[str, Any]:
    """Each part of the split, with the training part first. One that is alone has no name."""
    if isinstance(given, list | tuple) and len(given) in (2, 4) and not _is_table(given[0]):
        given = dict(zip(KEYS, given, strict=False))
    elif isinstance(given, list | tuple) and len(given) == 2 and not _is_row(given[0]):
        given = dict(zip(_PARTS, given, strict=True))
    if not isinstance(given, Mapping):
        return {"": given}
    arrays = {key: given[name] for key, name in usual_names(given).items()}
    if arrays.keys() >= set(KEYS[:2]):
        return {
            part: _Lists(
                arrays[f"x_{part}"], arrays.get(f"y_{part}", ()), arrays.get("class_names")
            )
            for part in _PARTS
            if f"x_{part}" in arrays
        }
    named = {split_in(str(key)): key for key in sorted(given, key=lambda key: -len(str(key)))}
    if "train" not in named:
        return {"": given}
    used = {part: named[part] for part in (*_PARTS, "validation") if part in named}
    for key in given.keys() - used.values():
        note_unused(f"the part {key}", "call it train, test or validation")
    if len(used) == 1:
        return {"": given[used["train"]]}
    return {part: given[key] for part, key in used.items()}


def _is_row(given: Any) -> bool:
    return isinstance(given, Mapping) and any(isinstance(value, str) for value in given.values())


def _rows(source: Any) -> Iterator[Mapping[Any, Any]]:
    if isinstance(source, Mapping) or hasattr(source, "columns"):  # a mapping of columns
        keys = list(getattr(source, "columns", source))
        rows = zip(*(source[key] for key in keys), strict=True)
        yield from (dict(zip(keys, values, strict=True)) for values in rows)
        return
    if isinstance(source, list | tuple) and len(source) == 2 and not _is_table(source[0]):
        source = source if _is_row(source[0]) else _Lists(*source)
    elif isinstance(source, data.Dataset) and not isinstance(source, data.IterableDataset):
        source = map(source.__getitem__, range(len(source)))  # type: ignore[arg-type]
    for item in source:
        if not isinstance(item, Mapping | list | tuple):
            raise InputError(_FORMS)
        yield item if isinstance(item, Mapping) else {"text": item[0], "label": item[1]}


def _checked(rows: Iterator[Mapping[Any, Any]]) -> list[Mapping[Any, Any]]:
    try:
        return list(rows)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{_FORMS} ({error})") from error


def _class_names(source: Any, found: tables.Table, columns: Columns) -> dict[str, str]:
    """The names that the source has for its numbers. Hugging Face's −1 becomes a missing label."""
    if (place := columns.places(found.header).get("label")) is None:
        return {}
    features = getattr(source, "features", None)
    feature = features.get(found.header[place]) if isinstance(features, Mapping) else None
    if (names := getattr(feature, "names", getattr(source, "classes", None))) is None:
        return {}
    for cells in found.records.values():
        cells[place] = "" if feature is not None and cells[place] == "-1" else cells[place]
    return {str(number): str(name) for number, name in enumerate(names)}
