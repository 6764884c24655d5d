"""A list of labelled image files, as a data set that reads them on demand."""

import functools
import hashlib
import os
import unicodedata
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cltrain.config import limits
from cltrain.config.options import Config
from cltrain.data import images
from cltrain.data.dataset import HELD_OUT, Dataset, Pool
from cltrain.data.fingerprints import fingerprint
from cltrain.data.form import Form, Needs
from cltrain.data.labels import in_natural_order
from cltrain.data.parts import PARTS
from cltrain.data.samples import Origin, Streamed
from cltrain.errors import InputError, notify


class Entry(NamedTuple):
    """One image file, with its label and the part of the split that it belongs to."""

    path: str
    label: str
    part: str = "train"
    task: str = ""


@dataclass
class Listing:
    """The image files that a folder or a manifest lists, before any is decoded."""

    entries: list[Entry]
    names: Mapping[str, str] = field(default_factory=dict)
    """The class name for each label that is only a code."""
    tasks: dict[str, list[str]] = field(default_factory=dict)
    """Each task's labels, by the task's name and in the tasks' order."""
    held_out: float = HELD_OUT

    def dataset(self, config: Config, like: Form | None, needs: Needs) -> Dataset:
        """The data set of these files, whose images get the form `like` if it is given."""
        parts = {
            part: [entry for entry in self.entries if entry.part == part] for part in PARTS.values()
        }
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
        decoder, form = images.decoder_for(headers, like, config.image_size, needs)
        samples = Streamed(
            Origin(images.FileReader(paths, decoder), config.workers),
            torch.arange(len(entries)),
            form.example,
            torch.tensor(list(map(number_of, entries)), dtype=torch.int64),
        )
        ids = torch.tensor(list(map(_fingerprint, paths)))
        pool = None if test else Pool.of(samples, self.held_out, ids)
        held = pool.held if pool else torch.arange(len(entries)) >= len(train)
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
            form,
            pool,
            tasks,
            sums,
            can_stream=True,
            names_recur=recur,
            paths=paths,
            loses_colour=functools.partial(_first_in_colour, paths, headers, decoder),
        )


def as_label(text: str) -> str:
    """The text in Unicode's composed form, since macOS stores an accent as two characters."""
    whole = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", whole)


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
        try:
            line = f"{label}/{as_label(os.path.basename(path))}/{os.stat(path).st_size}\n"
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        value = zlib.crc32(line.encode(), value)
    return f"{value:08x}"
