"""Lists of labelled image files, with their train and test parts, as data sets."""

import csv
import functools
import hashlib
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from cltrain.data.convert import images
from cltrain.data.convert.images import SUFFIXES
from cltrain.data.convert.sample_format import Form, Needs
from cltrain.data.dataset import HELD_OUT, Dataset, Pool, in_natural_order
from cltrain.data.fingerprints import fingerprint
from cltrain.data.samples import Origin, Streamed
from cltrain.errors import InputError, notify
from cltrain.options import limits
from cltrain.options.run import Config

PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}
_WORD = re.compile(
    f"({'|'.join(PARTS)}|evaluation)(val|valid)?(sets?|data|images|imgs|split|list)?"
)
_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_A_SPLIT = re.compile("(splits?|folds?|kfold|partition|holdout)")


def part_in(name: str) -> str | None:
    """The part that a word of the name stands for, as in trainset, seg_test or ValImages."""
    found = (_WORD.fullmatch(word.lower()) for word in _WORDS.findall(name))
    return next((PARTS.get(match[1], "validation") for match in found if match), None)


def suggests_split(name: str) -> bool:
    """Whether a file, an array or a column of this name may say how the data is split."""
    words = _WORDS.findall(name)
    return bool(part_in(name)) or any(_OF_A_SPLIT.fullmatch(word.lower()) for word in words)


def counterparts(path: Path) -> list[Path]:
    """What lies beside a training file or folder under the same name for another part.

    For real_train.txt these are real_test.txt and real_val.txt, with the test part first.
    """

    def without_part(name: str) -> str:
        return _WORDS.sub(lambda word: "" if part_in(word[0]) else word[0].lower(), name)

    if part_in(path.name) != "train":
        return []
    found = [
        (part, other)
        for other in path.parent.iterdir()
        if (part := part_in(other.name)) in ("test", "validation")
        and without_part(other.name) == without_part(path.name)
    ]
    return [other for _, other in sorted(found)]


def note_unused(what: object, remedy: str) -> None:
    """Tells the user of a split that the run does not follow."""
    notify(f"{what} may hold a split of the data, which is not used: {remedy}")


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
