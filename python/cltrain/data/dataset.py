"""A checked data set: inputs as they are stored, and labels that count from 0."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cltrain.errors import InputError

KEYS = ("x_train", "y_train", "x_test", "y_test")

Arrays = Mapping[str, Any] | tuple[Any, ...] | list[Any]


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: Tensor
    labels: Tensor
    queries: Tensor | None = None
    """A frozen network's features of the inputs. Only `batches` passes them on."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Samples":
        return Samples(self.inputs[rows], self.labels[rows])

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(
            torch.cat([self.inputs, other.inputs]), torch.cat([self.labels, other.labels])
        )

    def to(self, device: torch.device) -> "Samples":
        return Samples(self.inputs.to(device), self.labels.to(device))

    def batches(
        self, size: int | list[int], shuffle: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, ...]]:
        columns = [column for column in vars(self).values() if column is not None]
        if shuffle is None:
            yield from zip(*(column.split(size) for column in columns), strict=True)
            return
        for rows in torch.randperm(len(self), generator=shuffle).to(self.labels.device).split(size):
            yield tuple(column.index_select(0, rows) for column in columns)


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    class_names: list[str]

    def checksums(self) -> dict[str, str]:
        """They tell data sets apart that have the same name."""
        sums = {}
        for part, samples in (("train", self.train), ("test", self.test)):
            value = 0
            for column in (samples.inputs, samples.labels):
                value = zlib.crc32(column.cpu().contiguous().view(torch.uint8).numpy().data, value)
            sums[part] = f"{value:08x}"
        return sums

    @classmethod
    def from_arrays(cls, arrays: Arrays, *, images: bool = False) -> "Dataset":
        """With `images`, inputs of any dtype that have three or four dimensions become NCHW."""
        if not isinstance(arrays, Mapping):
            if not isinstance(arrays, tuple | list) or len(arrays) != len(KEYS):
                raise InputError(f"a data set is a name, a path, or ({', '.join(KEYS)})")
            arrays = dict(zip(KEYS, arrays, strict=True))
        if missing := [key for key in KEYS if key not in arrays]:
            raise InputError(
                f"{', '.join(missing)} missing; found {', '.join(arrays) or 'nothing'}"
            )
        train, test = (_inputs(key, arrays[key], images) for key in ("x_train", "x_test"))
        if train.shape[1:] != test.shape[1:] or train.dtype != test.dtype:
            raise InputError(
                f"samples of x_train are {train.dtype} {tuple(train.shape[1:])}, "
                f"but those of x_test are {test.dtype} {tuple(test.shape[1:])}"
            )
        train_labels = _labels("y_train", arrays["y_train"], len(train))
        test_labels = _labels("y_test", arrays["y_test"], len(test))
        classes = np.unique(train_labels)
        if unseen := sorted(set(test_labels.tolist()) - set(classes.tolist())):
            raise InputError(f"y_test has labels that y_train lacks: {unseen[:10]}")
        return cls(
            Samples(train, torch.from_numpy(np.searchsorted(classes, train_labels))),
            Samples(test, torch.from_numpy(np.searchsorted(classes, test_labels))),
            _names(classes, arrays.get("class_names")),
        )


def _inputs(key: str, array: Any, images: bool) -> Tensor:
    try:
        inputs = (
            array.detach()
            if isinstance(array, Tensor)
            else torch.tensor(np.ascontiguousarray(array))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be an array of numbers: {error}") from error
    if inputs.dim() < 2 or inputs.numel() == 0:
        raise InputError(f"{key} must hold one sample a row, but has shape {tuple(inputs.shape)}")
    if images and not inputs.is_floating_point():
        pixels = inputs.to(torch.uint8)
        inputs = (
            pixels if inputs.dim() > 2 and torch.equal(pixels.to(inputs.dtype), inputs) else inputs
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
    labels = array.detach().cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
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
    if len(names) == len(classes):
        return names
    if classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < len(names):
        return [names[label] for label in classes]
    raise InputError(f"class_names has {len(names)} names for {len(classes)} classes")
