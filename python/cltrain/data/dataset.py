"""A checked data set: inputs as they are stored, and labels that count from 0."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cltrain.config import limits
from cltrain.data.samples import Samples
from cltrain.errors import InputError

KEYS = ("x_train", "y_train", "x_test", "y_test")
HELD_OUT = 0.2
"""The share of each class that is scored on, if a data set has no test part."""

Arrays = Mapping[str, Any] | tuple[Any, ...] | list[Any]


@dataclass
class Dataset:
    """The training and test samples of a data set, before they are cut into tasks."""

    train: Samples
    test: Samples
    class_names: list[str]
    tasks: list[list[int]] | None = None
    """Each task's classes, where the data set says so itself."""
    sums: dict[str, str] = field(default_factory=dict)
    was_read: bool = False
    """Whether every streamed sample is known to be readable."""

    def checksums(self) -> dict[str, str]:
        """A checksum of each part, which tells apart data sets that have the same name."""
        for part, samples in (("train", self.train), ("test", self.test)):
            if part not in self.sums:
                value = 0
                for column in (samples.inputs, samples.labels):
                    data = column.cpu().contiguous().view(torch.uint8).numpy().data
                    value = zlib.crc32(data, value)
                self.sums[part] = f"{value:08x}"
        return self.sums

    @classmethod
    def of(cls, parts: list[Samples], names: list[str], sums: dict[str, str]) -> "Dataset":
        """Builds a data set from its parts. If there is only one, a share of it is held out."""
        if len(parts) == 1:
            held = torch.from_numpy(held_out(parts[0].labels.numpy()))
            parts = [parts[0][~held], parts[0][held]]
        return cls(parts[0], parts[1], names, sums=sums, was_read=True)

    @classmethod
    def from_arrays(cls, arrays: Arrays, *, images: bool = False) -> "Dataset":
        """Checks arrays and builds a data set. With `images`, 3-D and 4-D inputs become NCHW."""
        if not isinstance(arrays, Mapping):
            if not isinstance(arrays, tuple | list) or len(arrays) not in (2, len(KEYS)):
                raise InputError(f"a data set is a name, a path, a Dataset, or ({', '.join(KEYS)})")
            arrays = dict(zip(KEYS, arrays, strict=False))
        # A test part under another name must not be replaced by a held-out one unnoticed.
        alone = "x_train" in arrays and not re.search("test|val", " ".join(map(str, arrays)))
        keys = KEYS[:2] if alone else KEYS
        if missing := [key for key in keys if key not in arrays]:
            raise InputError(
                f"{', '.join(missing)} missing; found {', '.join(arrays) or 'nothing'}"
            )
        train, *test = inputs = [as_inputs(key, arrays[key], images) for key in keys[::2]]
        if test and (train.shape[1:] != test[0].shape[1:] or train.dtype != test[0].dtype):
            raise InputError(
                f"samples of x_train are {train.dtype} {tuple(train.shape[1:])}, "
                f"but those of x_test are {test[0].dtype} {tuple(test[0].shape[1:])}"
            )
        given = [arrays[key] for key in keys[1::2]]
        labels, names = numbered(given, arrays.get("class_names"), list(map(len, inputs)))
        return cls.of(list(map(Samples, inputs, labels)), names, {})


def numbered(
    given: list[Any], names: Sequence[Any] | None, counts: list[int] | None = None
) -> tuple[list[Tensor], list[str]]:
    """The labels of each part as numbers from 0, and the names of the classes."""
    parts = list(map(_labels, KEYS[1::2], given, counts or map(len, given)))
    classes = np.unique(parts[0])
    limits.check("classes", len(classes), limits.CLASSES, ": are the labels classes?")
    if unseen := sorted(set(parts[-1].tolist()) - set(classes.tolist())):
        raise InputError(f"y_test has labels that y_train lacks: {unseen[:10]}")
    return [torch.from_numpy(np.searchsorted(classes, labels)) for labels in parts], _names(
        classes, names
    )


def held_out(labels: np.ndarray, share: float = HELD_OUT) -> np.ndarray:
    """A mask of the samples to score on. It depends on no seed and on no other class."""
    held = np.zeros(len(labels), bool)
    for rows in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        count = min(len(rows) - 1, max(1, round(share * len(rows))))
        held[np.random.RandomState(0).permutation(rows)[:count]] = True
    return held


def as_inputs(key: str, array: Any, images: bool) -> Tensor:
    """Checks an array of samples, and converts it to the form in which samples are stored."""
    try:
        inputs = (
            array.detach()
            if isinstance(array, Tensor)
            else torch.tensor(np.ascontiguousarray(array))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be an array of numbers: {error}") from error
    if inputs.dim() > 3:
        pixels = math.prod(sorted(inputs.shape[1:])[-2:])
        limits.check(f"pixels in an image of {key}", pixels, limits.PIXELS)
    if inputs.dim() < 2 or inputs.numel() == 0:
        raise InputError(f"{key} must hold one sample a row, but has shape {tuple(inputs.shape)}")
    if images and not inputs.is_floating_point():
        narrow = inputs.to(torch.uint8)
        inputs = (
            narrow if inputs.dim() > 2 and torch.equal(narrow.to(inputs.dtype), inputs) else inputs
        )
        inputs = inputs if inputs.dtype == torch.uint8 else inputs.float()
    if inputs.is_floating_point():
        inputs = inputs.float()
        if not inputs.isfinite().all():
            row = int(inputs.isfinite().flatten(1).all(1).int().argmin())
            raise InputError(f"sample {row} of {key} holds NaN or infinity")
    return _channels_first(key, inputs) if images or inputs.dtype == torch.uint8 else inputs


def _channels_first(key: str, images: Tensor) -> Tensor:
    if images.dim() == 3:
        return images[:, None]
    if images.dim() != 4 or images.shape[1] == images.shape[3] > 4:
        return images
    if images.shape[1] == images.shape[3] > 1:
        raise InputError(f"{key} has shape {tuple(images.shape)}, which may be NHWC or NCHW")
    return images.permute(0, 3, 1, 2).contiguous() if images.shape[3] < images.shape[1] else images


def _labels(key: str, array: Any, count: int) -> np.ndarray:
    try:
        labels = array.detach().cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
    except ValueError as error:
        raise InputError(f"{key} must hold one label for each sample") from error
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{key} must hold one label for each of {count} samples, not {labels.shape}"
        )
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise InputError(f"{key} holds numbers that are not whole, so they name no class")
        labels = labels.astype(np.int64)
    return _text(labels).ravel()


def _text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _names(classes: np.ndarray, given: Sequence[Any] | None) -> list[str]:
    """Names are listed for each class that occurs, or looked up by an integer label."""
    if given is None:
        return [str(label) for label in classes.tolist()]
    names = [str(name) for name in _text(np.ravel(given)).tolist()]
    if classes.dtype.kind == "U" and set(classes.tolist()) <= set(names):
        return classes.tolist()  # the labels are the names, which may be listed in any order
    if len(names) == len(classes):
        return names
    if classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < len(names):
        return [names[label] for label in classes]
    raise InputError(f"class_names has {len(names)} names for {len(classes)} classes")
