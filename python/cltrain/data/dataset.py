"""A checked data set: inputs as they are stored, and labels of any type as numbers from 0."""

import collections
import functools
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cltrain.data.convert import arrays
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.samples import Samples, Streamed
from cltrain.data.workers import Reader
from cltrain.errors import InputError, notify
from cltrain.options import limits

_WHOLE = re.compile(r"-?[0-9]{1,18}")
KEYS = ("x_train", "y_train", "x_test", "y_test")
MISSING_LABELS = frozenset(["", "nan", "<na>", "n/a"])
"""How pandas and spreadsheets write a missing label, in lower case."""
HELD_OUT = 0.2
"""The share of each class that is scored on, if a data set has no test part."""

Arrays = Mapping[str, Any] | tuple[Any, ...] | list[Any]
Key = tuple[str, int]
"""A class's name, and how many other classes before it have the same name."""

_OTHER_NAMES = [
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("x", "y"),
    ("images", "labels"),
    ("features", "labels"),
]


class Unsplit(NamedTuple):
    """All samples of a data set that came without a test part, of which a share is held out."""

    samples: Samples
    share: float = HELD_OUT
    fingerprints: Tensor | None = None
    """One for each sample, if the reader already has them."""

    @property
    def held(self) -> Tensor:
        """A mask of the samples that are held out, before any copies have been looked for."""
        return held_out(self.samples.labels, self.share)


@dataclass
class Dataset:
    """The training and test samples of a data set, before they are cut into tasks."""

    train: Samples
    test: Samples
    class_names: list[str]
    format: SampleFormat
    unsplit: Unsplit | None = None
    """None if the data set came with a test part."""
    tasks: list[list[int]] | None = None
    """Each task's classes, where the data set says so itself."""
    sums: dict[str, str] = field(default_factory=dict)
    can_stream: bool = False
    """Whether the samples may be read again in each epoch, in place of being held."""
    names_recur: bool = False
    """Whether a class has a number for each of the `tasks` that it is in, all with one name."""
    paths: Sequence[str] = ()
    """Each sample's file or place in a table, by the row numbers of the streamed samples."""
    is_curated: bool = False
    """Whether it is a published set of arrays, in which like images are no copies."""
    loses_colour: Callable[[], str | None] = lambda: None
    """Names an image in colour, if the format makes it grey."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """For each name in the data that the run does not use, the run's."""
    as_read: "Dataset | None" = None
    """The data set before it was renamed."""

    def with_names(self, renamed: Mapping[str, str]) -> "Dataset":
        """The data set under the run's names. Classes that get one name become one."""
        plain = self.as_read or self
        if not renamed:
            return plain
        names = [renamed.get(name, name) for name in plain.class_names]
        recur = plain.names_recur or len(set(names)) < len(set(plain.class_names))
        return replace(plain, class_names=names, names_recur=recur, renamed=renamed, as_read=plain)

    def name_of(self, part: Samples, row: int) -> str:
        """What the user calls a sample of `train` or `test`."""
        row = int(part.rows[row]) if isinstance(part, Streamed) else row
        if self.paths:
            return self.paths[row]
        return f"{'test ' if part is self.test and not self.unsplit else ''}sample {row}"

    @property
    def has_own_pictures(self) -> bool:
        """Whether it has a user's images, among which two that look alike are copies."""
        example = self.format.example
        return example.dim() == 4 and not (self.is_curated or example.is_complex())

    @functools.cached_property
    def keys(self) -> list[Key]:
        """For each number, the class that it stands for."""
        names = self.class_names
        return [(name, 0) for name in names] if self.names_recur else keys_of(names)

    def checksums(self) -> dict[str, str]:
        """A checksum of each part, which tells apart data sets that have the same name."""
        for part, samples in (("train", self.train), ("test", self.test)):
            if part not in self.sums:
                value = 0
                for column in samples.blocks():
                    value = zlib.crc32(column.contiguous().numpy().data, value)
                value = zlib.crc32(samples.labels.contiguous().numpy().data, value)
                self.sums[part] = f"{value:08x}"
        return self.sums

    def changed_parts(self, checksums: Mapping[str, str]) -> list[str]:
        """The parts, train or test, that do not have those checksums."""
        now = self.checksums()
        return [key.split("_")[0] for key, value in checksums.items() if now.get(key) != value]

    @classmethod
    def of(
        cls,
        parts: list[Samples],
        names: list[str],
        format: SampleFormat,
        fingerprints: Tensor | None = None,
    ) -> "Dataset":
        """Builds a data set from its parts. If there is only one, a share of it is held out."""
        if len(parts) == 2:
            return cls(parts[0], parts[1], names, format)
        unsplit = Unsplit(parts[0], fingerprints=fingerprints)
        return cls(parts[0][~unsplit.held], parts[0][unsplit.held], names, format, unsplit)

    @classmethod
    def from_arrays(
        cls,
        given: Arrays,
        like: SampleFormat | None = None,
        needs: ModelNeeds | None = None,
        *,
        from_file: bool = False,
    ) -> "Dataset":
        """Checks arrays, and builds a data set of the format `like`, if that is given."""
        if not isinstance(given, Mapping):
            if not isinstance(given, tuple | list) or len(given) not in (2, len(KEYS)):
                raise InputError(f"a data set is a name, a path, a Dataset, or ({', '.join(KEYS)})")
            given = dict(zip(KEYS, given, strict=False))
        names = usual_names(given)
        unused = [str(name) for name in given if name not in names.values()]
        # A test part under another name must not be replaced by a held-out one unnoticed.
        alone = not names.keys() & KEYS[2:] and not re.search("(?i)test|val", " ".join(unused))
        keys = KEYS[:2] if alone and "x_train" in names else KEYS
        if missing := [key for key in keys if key not in names]:
            raise InputError(
                f"{', '.join(missing)} missing; found {', '.join(map(str, given)) or 'nothing'}"
            )
        if unused:
            notify(
                f"of the arrays, only {', '.join(names.values())} are used: not {', '.join(unused)}"
            )
        found = {key: given[name] for key, name in names.items()}
        sources = {key: arrays.source_of(key, found[key]) for key in keys[::2]}
        numbers, class_names = numbered(
            [found[key] for key in keys[1::2]],
            found.get("class_names"),
            [source.shape[0] for source in sources.values()],
            revision=(like or SampleFormat).revision,
        )
        converters, format = arrays.convert(
            sources, like, needs or ModelNeeds(), from_file=from_file
        )
        labelled: list[Samples] = [
            Streamed(Reader(convert), format.example, labels)
            for convert, labels in zip(converters, numbers, strict=True)
        ]
        return cls.of(labelled, class_names, format)


def keys_of(names: Iterable[str]) -> list[Key]:
    """The keys of separate classes that have these names."""
    keys, counts = [], collections.Counter[str]()
    for name in names:
        keys.append((name, counts[name]))
        counts[name] += 1
    return keys


def usual_names(names: Iterable[Any]) -> dict[str, str]:
    """For each of `KEYS` and class_names that is among the names, how it is spelled there."""
    # Of two names that differ in their case alone, the one in lower case wins.
    spelled = {str(name).lower(): name for name in sorted(names, key=str)}
    if not spelled.keys() & KEYS:
        other = next((keys for keys in _OTHER_NAMES if spelled.keys() >= set(keys)), ())
        spelled |= {key: spelled[name] for key, name in zip(KEYS, other, strict=False)}
    for part in ("val", "valid", "validation"):
        if not spelled.keys() & KEYS[2:]:
            spelled |= {
                f"{v}_test": spelled[key] for v in "xy" if (key := f"{v}_{part}") in spelled
            }
    return {key: spelled[key] for key in (*KEYS, "class_names") if key in spelled}


def held_out(labels: Tensor, share: float) -> Tensor:
    """A mask of the samples to score on. It depends on no seed and on no other class."""
    held = np.zeros(len(labels), bool)
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        count = min(len(rows) - 1, max(1, round(share * len(rows))))
        held[np.random.RandomState(0).permutation(rows.numpy())[:count]] = True
    return torch.from_numpy(held)


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Sorts whole numbers by their value, and anything else as text."""
    labels = sorted(labels)
    return sorted(labels, key=int) if all(map(_WHOLE.fullmatch, labels)) else labels


def as_label(text: str) -> str:
    """The text in Unicode's composed spelling, since macOS stores an accent as two characters."""
    whole = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", whole)


def plain_spelling(name: str) -> str:
    """The name without its case and spacing. Single letters, such as A and a, keep their case."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()) if name[1:] else name


def numbered(
    given: list[Any], names: Sequence[Any] | None, counts: list[int], *, revision: int
) -> tuple[list[Tensor], list[str]]:
    """The training and maybe the test labels as numbers from 0, and the names of the classes.

    Labels that are digits as text count as those numbers, except under `revision` 1.
    """
    parts = list(map(_labels, KEYS[1::2], given, counts))
    if len({part.dtype.kind == "U" for part in parts}) > 1:
        parts = [part.astype(str) for part in parts]
    classes = np.unique(parts[0])
    if revision > 3 and (
        missing := [c for c in classes.tolist() if str(c).lower() in MISSING_LABELS]
    ):
        raise InputError(
            f"sample {parts[0].tolist().index(missing[0])} of y_train has {missing[0]!r} in place "
            "of a label: leave such samples out, or give their class another name"
        )
    limits.check("classes", len(classes), limits.CLASSES, ": are the labels classes?")
    if unseen := sorted(set(parts[-1].tolist()) - set(classes.tolist())):
        raise InputError(f"y_test has labels that y_train lacks: {unseen[:10]}")
    order = np.arange(len(classes))
    if revision > 1 and _are_digits(classes):
        order = classes.astype(np.int64).argsort(kind="stable")
    numbers = [torch.from_numpy(order.argsort()[np.searchsorted(classes, part)]) for part in parts]
    return numbers, _names(classes[order], names, revision)


def _are_digits(classes: np.ndarray) -> bool:
    return classes.dtype.kind == "U" and all(map(_WHOLE.fullmatch, classes.tolist()))


def _labels(key: str, array: Any, count: int) -> np.ndarray:
    try:
        labels = array.detach().cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
    except ValueError as error:
        raise InputError(f"{key} must hold one label for each sample") from error
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{key} must hold one label for each of {count} samples, not {labels.shape}"
        )
    if labels.dtype.kind == "O" or (labels.dtype.kind == "U" and isinstance(array, list | tuple)):
        # Among text, NumPy would turn an empty cell's NaN into a class called nan.
        items = np.asarray(array, object).ravel().tolist()
        if missing := [row for row, item in enumerate(items) if is_missing(item)]:
            raise InputError(f"sample {missing[0]} of {key} has no label")
        labels = np.array(items)
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise InputError(f"{key} holds numbers that are not whole, so they name no class")
        if np.abs(labels).max() > 2 ** (np.finfo(labels.dtype).nmant + 1):
            raise InputError(
                f"{key} holds numbers too large for {labels.dtype} to tell apart: save the labels "
                "as integers or as text"
            )
        labels = labels.astype(np.int64)
    return _text(labels).ravel()


def is_missing(item: object) -> bool:
    """Whether it is what Python, NumPy or pandas puts in an empty cell."""
    return item is None or str(item) == "<NA>" or (isinstance(item, float) and np.isnan(item))


def _text(array: np.ndarray) -> np.ndarray:
    """Bytes that are no UTF-8 are written as escapes, so that two names never become one."""
    return np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array


def _names(classes: np.ndarray, given: Sequence[Any] | None, revision: int) -> list[str]:
    """Names are listed for each class that occurs, or looked up by an integer label."""
    labels = [str(label) for label in classes.tolist()]
    if given is None:
        return labels
    names = [str(name) for name in _text(np.ravel(given)).tolist()]
    if classes.dtype.kind == "U" and set(labels) <= set(names):
        return labels  # the labels are the names, which may be listed in any order
    if revision > 1 and _are_digits(classes):
        classes = classes.astype(np.int64)
    if len(names) != len(classes):
        if not (classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < len(names)):
            raise InputError(f"class_names has {len(names)} names for {len(classes)} classes")
        names = [names[label] for label in classes]
    elif classes.dtype.kind == "U":
        pairs = ", ".join(f"{a} is {b}" for a, b in zip(labels[:5], names, strict=False))
        notify(f"class_names is matched to the labels in their sorted order: {pairs}")
    if shared := [name for name, count in collections.Counter(names).items() if count > 1]:
        notify(
            f"class_names gives several classes the name {shared[0]}. They are learned and scored "
            "as separate classes, but their predictions will read the same"
        )
    return names
