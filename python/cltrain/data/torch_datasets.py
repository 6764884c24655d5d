"""Any torch `Dataset`. It is read once, and kept unless it is too large."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from cltrain.config.options import Config
from cltrain.data import images, room
from cltrain.data.dataset import Dataset, as_inputs, numbered
from cltrain.data.samples import Origin, Samples, Streamed
from cltrain.errors import InputError

_SURVEYED = 200
_INPUT_KEYS = ("image", "img", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")


def parts_of(given: Any) -> list[Any] | None:
    """The training `Dataset` and maybe a test one, or None if `given` holds no `Dataset`."""
    if isinstance(given, Mapping):
        given = [given[key] for key in ("train", "test") if key in given]
    parts = list(given) if isinstance(given, tuple | list) else [given]
    fits = (
        isinstance(part, data.Dataset)
        or (
            hasattr(part, "__getitem__")
            and not isinstance(part, Tensor | np.ndarray | list | tuple | str | Mapping)
        )
        for part in parts
    )
    return parts if len(parts) in (1, 2) and all(fits) else None


def read(parts: list[Any], config: Config, like: Tensor | None) -> Dataset:
    """Reads every item of the training `Dataset`, and of the test one if there is one."""
    some = [_pair(item)[0] for item in itertools.islice(_items(parts[0], _SURVEYED), _SURVEYED)]
    if not some:
        raise InputError("the data set has no samples")
    shape = None
    if isinstance(some[0], Image.Image) and like is not None:
        shape = images.check_takes_images(like)
    elif isinstance(some[0], Image.Image):
        shape = images.common_shape(list(map(images.header_of, some)), config.image_size)
    example = _as_tensor(some[0], shape, 0)[:0]
    found = [_read_once(_Reader(part, shape, example), config) for part in parts]
    labels, names = numbered([given for _, given, _ in found], _class_names(parts[0]))
    samples = [part.annotated(numbers) for (part, _, _), numbers in zip(found, labels, strict=True)]
    return Dataset.of(samples, names, {"train": found[0][2], "test": found[-1][2]})


def _items(source: Any, about: int | None = None) -> Iterator[Any]:
    if isinstance(source, data.IterableDataset):
        return iter(source)
    step = 1 if about is None else len(source) // about + 1
    return (source[row] for row in range(0, len(source), step))


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        item = [
            next((item[k] for k in keys if k in item), None) for keys in (_INPUT_KEYS, _LABEL_KEYS)
        ]
    if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
        raise InputError("a Dataset must give pairs (input, label), or dicts with image and label")
    return item[0], item[1]


def _as_tensor(value: Any, shape: images.Shape | None, row: int) -> Tensor:
    """One item's input as a batch of one."""
    if isinstance(value, Image.Image) and shape is not None:
        return torch.tensor(images.conformed(value, shape))[None]
    batch = value[None].cpu() if isinstance(value, Tensor) else np.asarray(value)[None]
    return as_inputs(f"the Dataset's item {row}", batch, images=False)


@dataclass(frozen=True)
class _Reader:
    source: Any
    shape: images.Shape | None
    example: Tensor

    def converted(self, value: Any, row: int) -> Tensor:
        inputs, example = _as_tensor(value, self.shape, row), self.example
        if inputs.shape[1:] != example.shape[1:] or inputs.dtype != example.dtype:
            raise InputError(
                f"the Dataset's item {row} is {inputs.dtype} {tuple(inputs.shape[1:])}, but the "
                f"first is {example.dtype} {tuple(example.shape[1:])}: resize them"
            )
        return inputs

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.cat([self.converted(_pair(self.source[row])[0], row) for row in rows.tolist()])


def _read_once(reader: _Reader, config: Config) -> tuple[Samples, list[Any], str]:
    """The samples without their labels, the labels as they came, and a checksum."""
    in_order, host = isinstance(reader.source, data.IterableDataset), torch.device("cpu")
    size = reader.example.shape[1:].numel() * reader.example.element_size()
    streams = not in_order and room.streams(config.stream, size * len(reader.source), host)
    kept, labels, checksum = [reader.example], [], 0
    for row, (value, label) in enumerate(map(_pair, _items(reader.source))):
        if in_order and room.streams(config.stream, size * row, host):
            raise InputError("an IterableDataset cannot be streamed, and this one cannot be held")
        inputs = reader.converted(value, row)
        labels.append(label.tolist() if isinstance(label, Tensor | np.ndarray) else label)
        checksum = zlib.crc32(inputs.contiguous().view(torch.uint8).numpy().data, checksum)
        kept += [] if streams else [inputs.clone()]  # a data set may hand out one tensor again
    rows, digest = torch.arange(len(labels)), f"{zlib.crc32(repr(labels).encode(), checksum):08x}"
    if streams:
        origin = Origin(reader, config.workers or 0)  # a user's Dataset may not survive a fork
        return Streamed(origin, rows, reader.example, rows), labels, digest
    return Samples(torch.cat(kept), rows), labels, digest


def _class_names(source: Any) -> Any:
    while isinstance(source, data.Subset):
        source = source.dataset
    # A target transform would make the labels mean something else.
    return None if getattr(source, "target_transform", None) else getattr(source, "classes", None)
