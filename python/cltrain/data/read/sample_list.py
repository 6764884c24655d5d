"""Labelled samples that a folder or a table lists, with their parts and tasks, as a data set."""

import collections
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.dataset import HELD_OUT, Dataset, Unsplit, in_natural_order
from cltrain.data.samples import Samples
from cltrain.errors import InputError, notify
from cltrain.options import limits


class Entry(NamedTuple):
    """One sample, with its label and the part of the split that it belongs to."""

    path: str
    """Its file, or its place in a table."""
    label: str
    part: str = "train"
    task: str = ""
    text: str = ""
    """The sample itself, if it is a text."""


class Contents(NamedTuple):
    """What the entries hold."""

    samples: Samples
    format: SampleFormat
    fingerprints: Tensor | None
    checksums: Callable[[str, Tensor], dict[str, str]]
    """From a part's name and the mask of its rows."""
    loses_colour: Callable[[], str | None] = lambda: None


@dataclass
class SampleList:
    """The samples that a folder or a table lists, before any is converted."""

    entries: list[Entry]
    names: Mapping[str, str] = field(default_factory=dict)
    """The class name for each label that is only a code."""
    tasks: dict[str, list[str]] = field(default_factory=dict)
    """Each task's labels, by the task's name and in the tasks' order."""
    held_out: float = HELD_OUT

    noun: ClassVar[str]
    """What a message calls the samples."""

    def assembled(self, contents_of: Callable[[list[Entry], Tensor], Contents]) -> Dataset:
        """The data set. `contents_of` gets the entries that are used, and their classes."""
        parts = collections.defaultdict(list)
        for entry in self.entries:
            parts[entry.part].append(entry)
        train, test = parts["train"], parts["test"] or parts["validation"]
        if not train:
            raise InputError(f"there are no training {self.noun}")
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
                f"{stray.path} is of the class {stray.label}, which has no training {self.noun}"
            )
        if parts["test"] and parts["validation"]:
            notify(
                f"the {len(parts['validation'])} validation {self.noun} are not used, since there "
                f"are test {self.noun} to score on"
            )
        entries = train + test
        contents = contents_of(entries, torch.tensor(list(map(number_of, entries))))
        samples = contents.samples
        unsplit = None if test else Unsplit(samples, self.held_out, contents.fingerprints)
        held = unsplit.held if unsplit else torch.arange(len(entries)) >= len(train)
        sums = contents.checksums("train", ~held) | contents.checksums("test", held)
        tasks = [[numbers[label, task] for label in labels] for task, labels in self.tasks.items()]
        if recur := len(pairs) > len(classes):
            value = zlib.crc32(samples.labels.numpy().data, zlib.crc32(str(tasks).encode()))
            sums["train_tasks"] = f"{value:08x}"
        return Dataset(
            samples[~held],
            samples[held],
            [self.names.get(label, label) for label, _ in pairs],
            contents.format,
            unsplit,
            tasks,
            sums,
            can_stream=True,
            names_recur=recur,
            paths=[entry.path for entry in entries],
            loses_colour=contents.loses_colour,
        )
