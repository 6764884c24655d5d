"""Lists of labelled image files, with their train and test parts, as data sets."""

import collections
import functools
import hashlib
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cltrain.data.convert import images
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.dataset import HELD_OUT, Dataset, Unsplit, as_label, in_natural_order
from cltrain.data.samples import Streamed, fingerprint
from cltrain.data.workers import Reader
from cltrain.errors import InputError, notify
from cltrain.options import limits


class Entry(NamedTuple):
    """One image file, with its label and the part of the split that it belongs to."""

    path: str
    label: str
    part: str = "train"
    task: str = ""


@dataclass
class ImageList:
    """The image files that a folder or a manifest lists, before any is decoded."""

    entries: list[Entry]
    names: Mapping[str, str] = field(default_factory=dict)
    """The class name for each label that is only a code."""
    tasks: dict[str, list[str]] = field(default_factory=dict)
    """Each task's labels, by the task's name and in the tasks' order."""
    held_out: float = HELD_OUT

    def dataset(self, workers: int | None, like: SampleFormat | None, needs: ModelNeeds) -> Dataset:
        """The data set of these files, whose images get the format `like` if it is given."""
        parts = collections.defaultdict(list)
        for entry in self.entries:
            parts[entry.part].append(entry)
        train, test = parts["train"], parts["test"] or parts["validation"]
        if not train:
            raise InputError("there are no training images")
        classes = in_natural_order({entry.label for entry in train})
        limits.check("classes", len(classes), limits.CLASSES)
        homes: dict[str, list[str]] = {label: [] for label in classes}
        for task, labels in self.tasks.items():
            for label in labels:
                homes[label].append(task)
        # A class gets a number for each of its tasks, so that each holds out its own samples.
        pairs = [(label, task) for label in classes for task in homes[label] or [""]]
        numbers = {pair: number for number, pair in enumerate(pairs)}

        def number_of(entry: Entry) -> int:
            if len(tasks := homes[entry.label] or [""]) > 1 and entry.task not in tasks:
                raise InputError(
                    f"{entry.path} is of the class {entry.label}, which is in several tasks: give "
                    "it one of those in the column task"
                )
            return numbers[entry.label, entry.task if tasks[1:] else tasks[0]]

        if stray := next((entry for entry in test if entry.label not in homes), None):
            raise InputError(
                f"{stray.path} is of the class {stray.label}, which has no training images"
            )
        if parts["test"] and parts["validation"]:
            notify(
                f"the {len(parts['validation'])} validation images are not used, since there are "
                "test images to score on"
            )
        entries = train + test
        paths = [entry.path for entry in entries]
        # A stored run of revision 1 scales each image on its own, so it needs no survey.
        headers = images.headers(paths) if like is None or like.revision > 1 else []
        decoder, format = images.decoder_for(headers, like, needs)
        labels_of_rows = torch.tensor(list(map(number_of, entries)), dtype=torch.int64)
        reader = Reader(images.FileReader(paths, decoder), workers)
        samples = Streamed(reader, format.example, labels_of_rows)
        ids = torch.tensor(list(map(_fingerprint, paths)))
        unsplit = None if test else Unsplit(samples, self.held_out, ids)
        held = unsplit.held if unsplit else torch.arange(len(entries)) >= len(train)
        sums = {}
        for part, rows in (("train", ~held), ("test", held)):
            sums[part] = _checksum([entries[row] for row in rows.nonzero().flatten().tolist()])
            sums[f"{part}_contents"] = f"{zlib.crc32(ids[rows].numpy().data):08x}"
        tasks = [[numbers[label, task] for label in labels] for task, labels in self.tasks.items()]
        if recur := len(pairs) > len(classes):
            value = zlib.crc32(samples.labels.numpy().data, zlib.crc32(str(tasks).encode()))
            sums["train_tasks"] = f"{value:08x}"
        return Dataset(
            samples[~held],
            samples[held],
            [self.names.get(label, label) for label, _ in pairs],
            format,
            unsplit,
            tasks,
            sums,
            can_stream=True,
            names_recur=recur,
            paths=paths,
            loses_colour=functools.partial(_first_in_colour, paths, headers, decoder),
        )


def _first_in_colour(
    paths: list[str], headers: list[images.Header], decoder: images.Decoder
) -> str | None:
    """The first file whose colours the decoder would turn grey."""
    suspects = (path for path, header in zip(paths, headers, strict=False) if header.colour)
    return next(filter(images.file_has_colour, suspects), None) if decoder.shape[0] == 1 else None


def _fingerprint(path: str) -> int:
    """It hashes the file's bytes, which takes far less time than decoding them."""
    with open(path, "rb") as file:
        return fingerprint(hashlib.file_digest(file, "sha256").digest())


def _checksum(entries: list[Entry]) -> str:
    """A checksum of labels, file names and sizes."""
    value = 0
    for path, label, *_ in entries:
        line = f"{label}/{as_label(os.path.basename(path))}/{os.stat(path).st_size}\n"
        value = zlib.crc32(line.encode(), value)
    return f"{value:08x}"
