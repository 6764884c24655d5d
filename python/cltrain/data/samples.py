"""Labelled samples, held on a device or read as they are needed."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]
Stream = Callable[[Sequence[Tensor], torch.device], Iterator[Tensor]]
"""From batches of row numbers to their inputs on the CPU, for use on a device.

A `Reader` is one.
"""

# Shuffled batches are gathered in blocks of this size, which fit in the processor's cache.
_BLOCK_BYTES = 1 << 19
# Whole sets are read in blocks of at most so many bytes and samples.
_LOADED_BYTES, _LOADED_AT_ONCE = 1 << 20, 1024


class Samples:
    """Inputs with their labels, held in tensors. Index it with a slice, row numbers or a mask."""

    def __init__(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> None:
        self._inputs = inputs
        self.labels = labels
        self.queries = queries
        """A frozen network's features of the inputs."""

    @property
    def inputs(self) -> Tensor:
        """All inputs as they are stored: before scaling, standardizing and augmentation."""
        return self._inputs

    @property
    def example(self) -> Tensor:
        """An empty batch, which has the shape, dtype and device of the inputs."""
        return self._inputs[:0]

    @property
    def nbytes(self) -> int:
        """The memory that the inputs take when they are held."""
        return len(self) * self.example.shape[1:].numel() * self.example.element_size()

    def __len__(self) -> int:
        return self.labels.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "Samples":
        queries = None if self.queries is None else self.queries[rows]
        return Samples(self._inputs[rows], self.labels[rows], queries)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples.joined([self, other])

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        """The samples of all parts, one after another."""
        return Samples(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))

    def annotated(self, labels: Tensor, queries: Tensor | None = None) -> "Samples":
        """The same inputs with other labels and queries."""
        return Samples(self._inputs, labels, queries)

    def changed(self, change: Change) -> "Samples":
        """The samples with a function applied to their inputs."""
        return Samples(change(self._inputs), self.labels)

    def to(self, device: torch.device) -> "Samples":
        """The inputs and labels on that device."""
        return Samples(self._inputs.to(device), self.labels.to(device))

    def held(self) -> "Samples":
        """The samples with all of their inputs in memory."""
        return self

    def batches(
        self, size: int | list[int], shuffle: torch.Generator | None = None, skip: int = 0
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yields tuples of inputs, labels and any queries, leaving out the first `skip` batches."""
        columns = [self._inputs, *self._annotations()]
        if shuffle is None:
            batches = zip(*(column.split(size) for column in columns), strict=True)
            return itertools.islice(batches, skip, None)
        order = torch.randperm(len(self), generator=shuffle)
        order = order.to(self.labels.device, non_blocking=True)
        sizes = list(map(len, order.split(size))) if isinstance(size, int) else size
        together = max(1, _BLOCK_BYTES * len(sizes) // max(1, self.nbytes))
        return itertools.islice(_gathered(columns, order, sizes, together), skip, None)

    def blocks(self) -> Iterator[Tensor]:
        """Yields all inputs in order, in blocks that take little memory."""
        size = min(_LOADED_AT_ONCE, max(4, _LOADED_BYTES * len(self) // max(1, self.nbytes)))
        return (batch[0] for batch in self.batches(size))

    def fingerprints(self) -> Tensor:
        """A hash of each input, by which a sample is known after it has been renamed or moved."""
        inputs = (row for block in self.blocks() for row in block.cpu().contiguous().numpy())
        return torch.from_numpy(np.fromiter(map(fingerprint, inputs), np.int64, len(self)))

    def _read(self, batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        """The samples as a `Stream`."""
        return map(self._inputs.cpu().__getitem__, batches)

    def _annotations(self) -> list[Tensor]:
        return [self.labels] if self.queries is None else [self.labels, self.queries]


def fingerprint(contents: Any) -> int:
    """64 bits of a hash of bytes, or of a contiguous array."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def _gathered(
    columns: list[Tensor], order: Tensor, sizes: list[int], together: int
) -> Iterator[tuple[Tensor, ...]]:
    blocks = [sizes[start : start + together] for start in range(0, len(sizes), together)]
    for block, rows in zip(blocks, order.split(list(map(sum, blocks))), strict=True):
        yield from zip(
            *(column.index_select(0, rows).split(block) for column in columns), strict=True
        )


class Streamed(Samples):
    """Samples that are read when needed. Only row numbers and labels are held."""

    def __init__(
        self,
        stream: Stream,
        example: Tensor,
        labels: Tensor,
        rows: Tensor | None = None,
        queries: Tensor | None = None,
    ) -> None:
        """`rows` are the samples' row numbers in the stream. They count from 0 if not given."""
        super().__init__(example[:0], labels, queries)
        self.stream, self.rows = stream, torch.arange(len(labels)) if rows is None else rows

    @property
    def inputs(self) -> Tensor:
        """Reads all inputs into one tensor."""
        inputs = self.example.new_empty(len(self), *self.example.shape[1:])
        start = 0
        for block in self.blocks():
            inputs[start : start + len(block)] = block
            start += len(block)
        return inputs

    def __getitem__(self, rows: Tensor | slice) -> Samples:
        picked = self.rows[rows.cpu() if isinstance(rows, Tensor) else rows]
        queries = None if self.queries is None else self.queries[rows]
        return Streamed(self.stream, self.example, self.labels[rows], picked, queries)

    def __add__(self, other: Samples) -> Samples:
        return joined_stream(self, other)

    def __radd__(self, other: Samples) -> Samples:
        return joined_stream(other, self)

    def annotated(self, labels: Tensor, queries: Tensor | None = None) -> Samples:
        """The same stream with other labels and queries."""
        return Streamed(self.stream, self.example, labels, self.rows, queries)

    def changed(self, change: Change) -> Samples:
        """A stream that applies the function to each batch as it is read."""
        return Streamed(lambda *wanted: map(change, self._read(*wanted)), self.example, self.labels)

    def to(self, device: torch.device) -> Samples:
        """A stream whose batches arrive on that device."""
        return Streamed(self.stream, self.example.to(device), self.labels.to(device), self.rows)

    def held(self) -> Samples:
        """Reads all inputs into memory."""
        return Samples(self.inputs, self.labels, self.queries)

    def batches(
        self, size: int | list[int], shuffle: torch.Generator | None = None, skip: int = 0
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yields the same batches as held samples would, reading each in turn."""
        count, device = len(self), self.labels.device
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        wanted = order.split(size)[skip:] if count else ()
        order = order.to(device, non_blocking=True)
        annotations = [column[order].split(size)[skip:] for column in self._annotations()]
        for inputs, *others in zip(self._read(wanted, device), *annotations, strict=False):
            inputs = inputs.pin_memory() if device.type == "cuda" else inputs
            yield inputs.to(device, non_blocking=True), *others

    def _read(self, batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        return self.stream([self.rows[rows] for rows in batches], device)


def joined_stream(first: Samples, second: Samples) -> Streamed:
    """The samples of both, one after the other, without a copy of either."""

    def stream(batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        boundary = len(first)
        firsts = first._read([rows[rows < boundary] for rows in batches], device)
        seconds = second._read([rows[rows >= boundary] - boundary for rows in batches], device)
        for rows, *inputs in zip(batches, firsts, seconds, strict=True):
            yield torch.cat(inputs)[(rows >= boundary).argsort(stable=True).argsort()]

    return Streamed(stream, first.example, torch.cat([first.labels, second.labels]))
