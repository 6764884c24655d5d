"""Labelled texts: in a table, in a folder of tables or of .txt files, or from Python."""

import dataclasses
import itertools
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor

from cltrain.data.convert import tokens
from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.dataset import Dataset
from cltrain.data.read.sample_list import Contents, Entry, SampleList
from cltrain.data.read.texts import files, objects
from cltrain.data.read.texts.tables import Columns
from cltrain.errors import InputError, notify
from cltrain.options.run import SourceOptions


def are_in(options: SourceOptions, given: Any = None) -> bool:
    """Whether the data from Python, or else the path in `options`, holds texts."""
    if given is not None:
        return bool(options.text_column) or objects.hold_texts(given)
    return bool(options.text_column) or files.hold_texts(Path(options.dataset).expanduser())


def read(options: SourceOptions, given: Any, format: SampleFormat, *, is_first: bool) -> Dataset:
    """The data set of the texts. A run's first one tells whether a text is a file of its own."""
    columns = Columns(options.text_column, options.label_column)
    if given is not None:
        entries, tasks, names = objects.read(given, columns)
        return _TextList(entries, names, tasks).dataset(format, "the data")
    path = Path(options.dataset).expanduser()
    if tables := files.tables_at(path):
        entries, tasks = files.read_tables(path, tables, columns)
    else:
        entries, tasks = files.read_documents(path), {}
    if is_first:
        format = dataclasses.replace(format, whole_files=not tables)
    return _TextList(entries, tasks=tasks).dataset(format, path)


class _TextList(SampleList):
    noun = "texts"

    def dataset(self, format: SampleFormat, source: object) -> Dataset:
        if empty := [entry.path for entry in self.entries if not entry.text]:
            notify(f"{len(empty)} texts are empty and are not used. The first is {empty[0]}")
            self.entries = [entry for entry in self.entries if entry.text]
            trained = {entry.label for entry in self.entries if entry.part == "train"}
            kept = {task: [c for c in own if c in trained] for task, own in self.tasks.items()}
            self.tasks = {task: labels for task, labels in kept.items() if labels}

        def contents_of(entries: list[Entry], labels: Tensor) -> Contents:
            def checksums(part: str, rows: Tensor) -> dict[str, str]:
                value = 0
                for entry in itertools.compress(entries, rows.tolist()):
                    value = zlib.crc32(f"{entry.label}\0{entry.text}\0".encode(), value)
                return {part: f"{value:08x}"}

            assert format.tokenizer is not None
            texts = [entry.text for entry in entries]
            samples = tokens.samples(texts, labels, format.tokenizer, lambda row: entries[row].path)
            return Contents(samples, format, None, checksums)

        try:
            return self.assembled(contents_of)
        except InputError as error:
            raise InputError(error if str(source) in str(error) else f"{source}: {error}") from None
