"""Turning labels of any type into numbers that count from 0, and giving the classes their names."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cltrain.config import limits
from cltrain.errors import InputError, notify

_KEYS = ("y_train", "y_test")
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Sorts whole numbers by their value, and anything else as text."""
    labels = sorted(labels)
    return sorted(labels, key=int) if all(map(_WHOLE.fullmatch, labels)) else labels


def plain_spelling(name: str) -> str:
    """The name without its case and spacing. Single letters, such as A and a, keep their case."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()) if name[1:] else name


def numbered(
    given: list[Any], names: Sequence[Any] | None, counts: list[int], *, revision: int
) -> tuple[list[Tensor], list[str]]:
    """The training and maybe the test labels as numbers from 0, and the names of the classes.

    Labels that are digits as text count as those numbers, except under `revision` 1 of `Form`.
    """
    parts = list(map(_labels, _KEYS, given, counts))
    if len({part.dtype.kind == "U" for part in parts}) > 1:
        parts = [part.astype(str) for part in parts]
    classes = np.unique(parts[0])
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
        for row in (row for row, item in enumerate(items) if _is_missing(item)):
            raise InputError(f"sample {row} of {key} has no label")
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


def _is_missing(item: object) -> bool:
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
