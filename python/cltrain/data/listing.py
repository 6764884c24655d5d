"""A list of labelled image files, as a data set that reads them on demand."""

import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cltrain.config import limits
from cltrain.config.options import Config
from cltrain.data import images
from cltrain.data.dataset import HELD_OUT, Dataset, held_out
from cltrain.data.samples import Origin, Samples, Streamed
from cltrain.errors import InputError

PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}
# At most so many headers choose the stored shape. Every file is checked when it is decoded.
_SURVEYED = 20_000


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

    def dataset(self, config: Config, like: Tensor | None) -> Dataset:
        """The data set of these files. `like` has any shape that a model has learned from."""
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
        if not test:
            held = held_out(np.array([numbers[entry.label] for entry in train]), self.held_out)
            train, test = (
                [e for e, is_held in zip(train, held, strict=True) if is_held == side]
                for side in (0, 1)
            )
        if like is None:
            some = (train + test)[:: len(train + test) // _SURVEYED + 1]
            shape = images.common_shape(
                images.headers(entry.path for entry in some), config.image_size
            )
        else:
            shape = images.check_takes_images(like)

        def samples(entries: list[Entry]) -> Samples:
            origin = Origin(
                images.FileReader([entry.path for entry in entries], shape), config.workers
            )
            labels = torch.tensor([numbers[entry.label] for entry in entries], dtype=torch.int64)
            example = torch.empty(0, *shape, dtype=torch.uint8)
            return Streamed(origin, torch.arange(len(entries)), example, labels)

        return Dataset(
            samples(train),
            samples(test),
            [self.names.get(label, label) for label in classes],
            [[numbers[label] for label in task] for task in self.tasks or []],
            {"train": _checksum(train), "test": _checksum(test)},
        )


def as_label(text: str) -> str:
    """The text in Unicode's composed form, since macOS stores an accent as two characters."""
    whole = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", whole)


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Sorts whole numbers by their value, as in an npz file, and anything else as text."""
    labels = sorted(labels)
    return (
        sorted(labels, key=int) if all(re.fullmatch(r"-?\d{1,18}", s) for s in labels) else labels
    )


def _checksum(entries: list[Entry]) -> str:
    """A checksum of labels, file names and sizes. Decoding a streamed set would take too long."""
    value = 0
    for path, label, _ in entries:
        try:
            line = f"{label}/{as_label(os.path.basename(path))}/{os.stat(path).st_size}\n"
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        value = zlib.crc32(line.encode(), value)
    return f"{value:08x}"
