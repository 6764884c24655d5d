"""A list of labelled image files, as a data set that reads them on demand."""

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
from cltrain.data import history, images
from cltrain.data.dataset import HELD_OUT, Dataset, Pool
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


@dataclass
class Listing:
    """The image files that a folder or a manifest lists, before any is decoded."""

    entries: list[Entry]
    names: Mapping[str, str] = field(default_factory=dict)
    """The class name for each label that is only a code."""
    tasks: list[list[str]] | None = None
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
        numbers = {label: number for number, label in enumerate(classes)}
        if stray := next((entry for entry in test if entry.label not in numbers), None):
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
            torch.tensor([numbers[entry.label] for entry in entries], dtype=torch.int64),
        )
        ids = torch.tensor(list(map(_fingerprint, paths)))
        pool = None if test else Pool.of(samples, self.held_out, ids)
        held = pool.held if pool else torch.arange(len(entries)) >= len(train)
        sums = {}
        for part, rows in (("train", ~held), ("test", held)):
            sums[part] = _checksum([entries[row] for row in rows.nonzero().flatten().tolist()])
            sums[f"{part}_contents"] = f"{zlib.crc32(ids[rows].numpy().data):08x}"
        return Dataset(
            samples[~held],
            samples[held],
            [self.names.get(label, label) for label in classes],
            form,
            pool,
            [[numbers[label] for label in task] for task in self.tasks or []],
            sums,
            can_stream=True,
        )


def as_label(text: str) -> str:
    """The text in Unicode's composed form, since macOS stores an accent as two characters."""
    whole = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", whole)


def _fingerprint(path: str) -> int:
    """It hashes the file's bytes, which takes far less time than decoding them."""
    with open(path, "rb") as file:
        return history.fingerprint(hashlib.file_digest(file, "sha256").digest())


def _checksum(entries: list[Entry]) -> str:
    """A checksum of labels, file names and sizes."""
    value = 0
    for path, label, _ in entries:
        try:
            line = f"{label}/{as_label(os.path.basename(path))}/{os.stat(path).st_size}\n"
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        value = zlib.crc32(line.encode(), value)
    return f"{value:08x}"
