"""Any torch `Dataset`. It is read once, and kept unless it is too large."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from cltrain.data import memory_limits
from cltrain.data.convert import arrays, images
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.dataset import Dataset, numbered
from cltrain.data.read.split_names import split_in
from cltrain.data.samples import Samples, Streamed, fingerprint
from cltrain.data.workers import Reader
from cltrain.errors import InputError, notify
from cltrain.options.run import SourceOptions

_SURVEYED = 200
_INPUT_KEYS = ("image", "img", "pixel_values", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")


def datasets_in(given: Any) -> list[Any] | None:
    """The training `Dataset` and maybe a test one, or None if `given` holds no `Dataset`."""
    unused = []
    if isinstance(given, Mapping):
        named = {split_in(str(key)): key for key in sorted(given, key=lambda k: -len(str(k)))}
        if "train" not in named:
            return None
        keys = [named[part] for part in ("train", "test", "validation") if part in named][:2]
        unused = [str(key) for key in given if key not in keys]
        given = [given[key] for key in keys]
    datasets = list(given) if isinstance(given, tuple | list) else [given]
    if len(datasets) not in (1, 2) or not all(map(_is_dataset, datasets)):
        return None
    if unused:
        notify(f"of the data sets, only {' and '.join(keys)} is used: not {', '.join(unused)}")
    return datasets


def _is_dataset(part: Any) -> bool:
    is_array = isinstance(part, list | tuple | str | Mapping) or hasattr(part, "__array__")
    return isinstance(part, data.Dataset) or (hasattr(part, "__getitem__") and not is_array)


class _UnforeseenImage(Exception):
    """An image has colour or depth, and none of those that were surveyed had."""


def read(
    datasets: list[Any], options: SourceOptions, like: SampleFormat | None, needs: ModelNeeds
) -> Dataset:
    """Reads every item of the training `Dataset`, and of the test one if there is one."""
    some = (_pair(item)[0] for item in itertools.islice(_items(datasets[0], _SURVEYED), _SURVEYED))
    if (first := next(some, None)) is None:
        raise InputError("the data set has no samples")
    if not isinstance(first, Image.Image):
        return _read(datasets, options, like, needs, None)
    headers = [images.header_of(x) for x in itertools.chain([first], some) if _is_image(x)]
    if not any(header.kind for header in headers):
        decoder, format = images.decoder_for(headers, like, needs)
        try:
            return _read(datasets, options, format, needs, decoder, watches=like is None)
        except _UnforeseenImage:
            pass
    every = (_pair(item)[0] for part in datasets for item in _items(part))
    headers = [images.header_of(x) for x in every if _is_image(x)]
    decoder, format = images.decoder_for(headers, like, needs)
    return _read(datasets, options, format, needs, decoder)


def first_input(dataset: Any) -> Any:
    """The input of a `Dataset`'s first item."""
    return _pair(next(_items(dataset)))[0]


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image)


def _read(
    datasets: list[Any],
    options: SourceOptions,
    like: SampleFormat | None,
    needs: ModelNeeds,
    decoder: images.Decoder | None,
    watches: bool = False,
) -> Dataset:
    found = {
        key: _read_once(key, _Inputs(part, decoder, watches), options.stream)
        for key, part in zip(["the training Dataset", "the test Dataset"], datasets, strict=False)
    }
    sources = {key: part.source for key, part in found.items()}
    values = {key: part.values for key, part in found.items()}
    converters, format = arrays.convert(sources, like, needs, values=values)
    contents = list(found.values())
    given, names = [part.labels for part in contents], _class_names(datasets[0])
    if len(datasets) == 2 and format.revision > 1:
        given[1] = _renumbered(given[1], _class_names(datasets[1]), names)
    numbers, names = numbered(given, names, list(map(len, given)), revision=format.revision)
    labelled: list[Samples] = []
    for convert, labels in zip(converters, numbers, strict=True):
        # Workers are used only when asked for, since a user's Dataset may not survive a fork.
        workers = options.workers if isinstance(convert.source, _Inputs) else 0
        labelled.append(Streamed(Reader(convert, workers or 0), format.example, labels))
    dataset = Dataset.of(labelled, names, format, contents[0].fingerprints)
    dataset.sums = {"train": contents[0].checksum, "test": contents[-1].checksum}
    dataset.can_stream = any(isinstance(source, _Inputs) for source in sources.values())
    if decoder is not None and decoder.shape[0] == 1:
        dataset.loses_colour = lambda: _first_in_colour(datasets)
    return dataset


def _first_in_colour(datasets: list[Any]) -> str | None:
    inputs = ((row, _pair(item)[0]) for part in datasets for row, item in enumerate(_items(part)))
    rows = (row for row, value in inputs if _is_image(value) and images.has_colour(value))
    return next((f"the Dataset's item {row}" for row in rows), None)


def _items(source: Any, about: int | None = None) -> Iterator[Any]:
    if isinstance(source, data.IterableDataset):
        if iter(source) is source:
            raise InputError("an IterableDataset must start anew each time that it is iterated")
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


@dataclass
class _Inputs:
    """The inputs of a `Dataset`, as a source of arrays. Its shape is set by reading it."""

    dataset: Any
    decoder: images.Decoder | None
    watches: bool
    """Whether the decoder was chosen from only some of the images."""
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(np.uint8)  # noqa: RUF009

    def batch_of(self, value: Any, row: int) -> np.ndarray:
        """One item's input as a batch of one. It must be like the first item's."""
        if isinstance(value, Image.Image) and self.decoder is not None:
            header = images.header_of(value) if self.watches else None
            if header and (header.kind or (header.colour and self.decoder.shape[0] == 1)):
                raise _UnforeseenImage
            value = self.decoder(value)
        batch = (arrays.as_numpy(value) if isinstance(value, Tensor) else np.asarray(value))[None]
        arrays.source_of(f"the Dataset's item {row}", batch)
        batch = batch.astype(np.float32, copy=False) if batch.dtype.kind == "f" else batch
        if not self.shape:
            self.shape, self.dtype = batch.shape, batch.dtype
        if batch.shape[1:] != self.shape[1:] or batch.dtype != self.dtype:
            raise InputError(
                f"the Dataset's item {row} is {batch.dtype} {batch.shape[1:]}, but the first is "
                f"{self.dtype} {self.shape[1:]}: give them one size and dtype"
            )
        return batch

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, row in enumerate(rows.tolist()):
            batch[place] = self.batch_of(_pair(self.dataset[row])[0], row)[0]
        return batch


class _Contents(NamedTuple):
    source: arrays.Source
    values: arrays.Scan
    labels: list[Any]
    fingerprints: Tensor
    checksum: str


def _read_once(key: str, inputs: _Inputs, stream: bool | None) -> _Contents:
    """Reads each item, and keeps the inputs in a temporary file unless they are to be streamed."""
    is_iterable, host = isinstance(inputs.dataset, data.IterableDataset), torch.device("cpu")
    values, labels, ids, checksum = None, [], [], 0

    def kept_bytes() -> Iterator[bytes]:
        nonlocal values, checksum
        for row, (value, label) in enumerate(map(_pair, _items(inputs.dataset))):
            batch = inputs.batch_of(value, row)
            values = arrays.scan_further(key, batch, row, values)
            labels.append(label.tolist() if isinstance(label, Tensor | np.ndarray) else label)
            is_raw_image = batch.dtype == np.uint8 and not _is_image(value)
            contents = (arrays.channels_first(key, batch) if is_raw_image else batch).tobytes()
            checksum = zlib.crc32(contents, checksum)
            ids.append(fingerprint(contents))
            count = row if is_iterable else len(inputs.dataset)
            if not memory_limits.streams(stream, batch.nbytes * count, host):
                yield batch.tobytes()
            elif is_iterable:
                raise InputError(
                    "an IterableDataset cannot be streamed, and this one cannot be held"
                )

    kept = arrays.mapped_to_file(kept_bytes())
    if values is None:
        raise InputError(f"{key} has no samples")
    inputs.shape = len(labels), *inputs.shape[1:]
    source: arrays.Source = kept.view(inputs.dtype).reshape(inputs.shape) if len(kept) else inputs
    digest = f"{zlib.crc32(repr(labels).encode(), checksum):08x}"
    return _Contents(source, values, labels, torch.tensor(ids), digest)


def _class_names(source: Any) -> Any:
    while isinstance(source, data.Subset):
        source = source.dataset
    if isinstance(source, data.ConcatDataset):
        named = [names for part in source.datasets if (names := _class_names(part)) is not None]
        if len({tuple(names) for names in named}) > 1:
            raise InputError(
                "the parts of the ConcatDataset list different classes, so one label would stand "
                "for several of them: give each part a target_transform to common labels"
            )
        return None
    # A target transform would make the labels mean something else.
    return None if getattr(source, "target_transform", None) else getattr(source, "classes", None)


def _renumbered(given: list[Any], test_names: Any, train_names: Any) -> list[Any]:
    """Test labels in the training set's numbers. Each `ImageFolder` numbers its own classes."""
    if test_names is None or train_names is None or list(test_names) == list(train_names):
        return given
    if not all(isinstance(x, int | np.integer) and 0 <= x < len(test_names) for x in given):
        return given
    numbers = {name: number for number, name in enumerate(train_names)}
    if unknown := sorted({test_names[label] for label in given} - numbers.keys()):
        raise InputError(f"the test Dataset has the class {unknown[0]}, which training lacks")
    return [numbers[test_names[label]] for label in given]
