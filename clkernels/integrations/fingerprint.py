"""Recognising a task's data in another process."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from clkernels.analysis.preserve_state import own_randomness

_SAMPLES = 16


def fingerprint(data: Any) -> str | None:
    """A hash of the length and of a few samples of a data set, or of a loader's.

    It is None for a stream, which reading might use up, and for data that is never the same twice.
    """
    indices = getattr(getattr(data, "sampler", None), "indices", None)
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    if isinstance(data, Mapping):
        parts = [fingerprint(part) for part in data.values()]
        return None if None in parts else _digest(parts)
    if isinstance(data, IterableDataset) or not (has_length(data) and hasattr(data, "__getitem__")):
        return None
    indices = range(len(data)) if indices is None else sorted(map(int, indices))
    places = sorted({(len(indices) - 1) * n // (_SAMPLES - 1) for n in range(_SAMPLES)})

    def read() -> str:
        with own_randomness(seed=0):  # Augmentation then draws the same each time.
            return _digest([len(indices), *(data[indices[place]] for place in places if indices)])

    return first if (first := read()) == read() else None


def has_length(batches: Any) -> bool:
    try:
        len(batches)
    except TypeError:  # also from a DataLoader whose data set has none
        return False
    return True


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _contents(value):
        digest.update(part)
    return digest.hexdigest()[:16]


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().flatten()
        # Another processor may round the last bits of a transformed image in another way.
        value = value.bfloat16() if value.is_floating_point() else value
        yield repr(value[:: 1 + len(value) // 4096].tolist()).encode()
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif hasattr(value, "tobytes"):  # an array or an image
        yield (
            repr(value.tolist()).encode() if getattr(value, "dtype", 0) == "O" else value.tobytes()
        )
    elif isinstance(value, Mapping):
        yield from _contents(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _contents(part)
    else:
        fields = getattr(value, "__dict__", {})
        known = Tensor | str | int | float | list
        yield from _contents({key: part for key, part in fields.items() if isinstance(part, known)})
