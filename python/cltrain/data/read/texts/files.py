"""Finding and reading the files of a data set of texts, and those that are to be predicted."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.convert.tokens import cleaned
from cltrain.data.read import folders, manifest, table
from cltrain.data.read.folders import IMAGES, TEXTS
from cltrain.data.read.sample_list import Entry
from cltrain.data.read.split_names import counterparts, note_unused, split_in
from cltrain.data.read.table import Row
from cltrain.data.read.texts import tables
from cltrain.data.read.texts.tables import Columns
from cltrain.errors import InputError
from cltrain.options import limits
from cltrain.options.text import decoded, note_guess

Tasks = dict[str, list[str]]
_SUFFIXES = {*tables.SUFFIXES, *manifest.SUFFIXES}
# A folder with so many images is one of images, whatever lies beside them.
_MANY_IMAGES = 100


def hold_texts(path: Path) -> bool:
    """Tells texts from images and arrays, at a glance."""
    if not path.is_dir():
        return path.suffix.lower() in _SUFFIXES and _is_table_of_texts(path)
    images = documents = 0
    for file in itertools.chain.from_iterable(map(folders.files_in, folders.subfolders(path))):
        images, documents = (
            images + IMAGES.matches(Path(file)),
            documents + TEXTS.matches(Path(file)),
        )
        if images > documents + _MANY_IMAGES:
            return False
    if images:
        return documents > 10 * images
    return bool(documents) or any(map(_is_table_of_texts, _tables_in(path)))


def _is_table_of_texts(file: Path) -> bool:
    return _glance(file.absolute(), file.stat().st_ctime_ns, file.stat().st_size)


@functools.lru_cache(maxsize=16)  # A sweep asks once for each of its runs.
def _glance(file: Path, *_version: int) -> bool:
    return tables.holds_texts(file)


def _tables_in(folder: Path) -> list[Path]:
    """The tables in a folder, or in the one folder that it holds, as an unpacked archive does."""
    files = sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))
    found = [
        file
        for file in files
        if file.suffix.lower()
        in (_SUFFIXES if split_in(file.stem) else {*tables.SUFFIXES} - {".json"})
    ]
    inside = folders.subfolders(folder)
    return (
        _tables_in(inside[0])
        if len(inside) == 1 and not (found or inside[0].is_symlink())
        else found
    )


def tables_at(path: Path) -> list[Path]:
    """The table to train on, and any that are to be scored on. It is empty for class folders."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(
                f"the model reads texts, and {path} is no CSV, TSV or JSONL file: save it as one"
            )
        return [path, *filter(Path.is_file, counterparts(path))]
    found = _tables_in(path)
    within = (file for folder in folders.subfolders(path) for file in folders.files_in(folder))
    documents = (file for file in map(Path, within) if TEXTS.matches(file) and file not in found)
    if not found or any(documents):
        return []
    trained = [file for file in found if split_in(file.stem) == "train"] or found
    if trained[1:]:
        names = ", ".join(file.name for file in trained[:5])
        raise InputError(f"{path} has the tables {names}: give --dataset the one to train on")
    used = tables_at(trained[0])
    for file in found:
        if file not in used and split_in(file.stem):
            note_unused(file, f"name it as {trained[0].name} is named, but for the word train")
    return used


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the source's name before the message of an error."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error


def read_tables(path: Path, files: Sequence[Path], columns: Columns) -> tuple[list[Entry], Tasks]:
    """The texts of the first file, and those of the others as the parts that their names say."""

    def rows_in(file: Path) -> list[Row]:
        with naming(file):
            return tables.labelled_rows(file, tables.read(file, columns), columns)

    parts = {str(files[0]): rows_in(files[0])}
    for file in files[1:]:
        if any(row.split not in ("", "train") for row in parts[str(files[0])]):
            note_unused(file, f"{files[0].name} has a split of its own")
            continue
        try:
            parts[str(file)] = [
                row._replace(split=split_in(file.name) or "") for row in rows_in(file)
            ]
        except table.NoLabels:
            note_unused(file, "it has no labels")
    return entries_of(path, parts)


def entries_of(source: object, parts: dict[str, list[Row]]) -> tuple[list[Entry], Tasks]:
    """The entries and the tasks of several tables' rows, which are given by the tables' names."""
    places = [f"{name}:{row.line}" for name, rows in parts.items() for row in rows]
    with naming(source):
        joined = list(itertools.chain(*parts.values()))
        rows, tasks = table.with_tasks(source, joined, SampleFormat.revision)
    entries = [
        Entry(place, row.label, row.split or "train", row.task, row.sample)
        for place, row in zip(places, rows, strict=True)
    ]
    return entries, tasks


def read_documents(root: Path) -> list[Entry]:
    """The .txt files of a folder that has a folder for each class."""
    entries = folders.entries_in(root, TEXTS)
    texts = _whole([entry.path for entry in entries])
    return [entry._replace(text=cleaned(text)) for entry, text in zip(entries, texts, strict=True)]


def _whole(files: Sequence[str]) -> list[str]:
    texts, guessed = [], []
    for file in map(Path, files):
        with naming(file):
            limits.check("bytes", file.stat().st_size, limits.MANIFEST_BYTES)
            text, is_guess = decoded(file)
        texts.append(text)
        if is_guess:
            guessed.append(file)
    if guessed:
        others = f", like {len(guessed) - 1} other files," if guessed[1:] else ""
        note_guess(f"{guessed[0]}{others}")
    return texts


def unlabelled(path: Path, columns: Columns, *, whole_files: bool) -> dict[str, str]:
    """The texts to predict, by their places: a table's rows, a folder's files, or a file's lines.

    With `whole_files`, a .txt file is one text.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. A text itself goes after --text")
    if path.is_dir():
        if not (files := folders.samples_in(path, TEXTS)):
            raise InputError(f"{path} holds no .txt files")
        return dict(zip(files, _whole(files), strict=True))
    if columns.text or path.suffix.lower() in tables.SUFFIXES:
        with naming(path):
            header, records = tables.read(path, columns)
            place = columns.text_place(header)
        return {f"{path}:{line}": cells[place] for line, cells in records.items()}
    if not TEXTS.matches(path) and path.suffix:
        raise InputError(
            f"the run has learned from texts, and {path} is no .txt, CSV or JSONL file"
        )
    (text,) = _whole([str(path)])
    if not cleaned(text):
        raise InputError(f"{path} is empty")
    if whole_files:
        return {str(path): text}
    lines = enumerate(io.StringIO(text, None), 1)
    return {f"{path}:{number}": line for number, line in lines if cleaned(line)}
