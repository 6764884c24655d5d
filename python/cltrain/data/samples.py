"""Labelled samples, held on a device or read as they are needed.

Slurm, systemd and `timeout` send SIGTERM to every process of a job. torch would answer a worker's
death with an error in the middle of a step.
"""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cltrain.errors import InputError

_STOPS = signal.SIGINT, signal.SIGTERM


def started(loader: DataLoader[Any]) -> Iterator[Any]:
    """The loader's batches, from workers that obey no signal to stop but their parent's."""
    if not loader.num_workers or not hasattr(signal, "sigwaitinfo"):
        return iter(loader)
    loader.worker_init_fn = _obey_parent_only
    # A forked worker inherits the mask, and so is safe from its first moment.
    start = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS if start == "fork" else ())
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _obey_parent_only(_worker: int) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        while signal.sigwaitinfo(_STOPS).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    threading.Thread(target=wait, daemon=True).start()


Change = Callable[[Tensor], Tensor]
Reader = Callable[[Tensor], Tensor]
"""From row numbers to those samples' inputs, on the CPU."""

# Shuffled batches are gathered in blocks of this size, which fit in the processor's cache.
_BLOCK_BYTES = 1 << 19
# Whole sets are read in blocks of at most so many bytes and samples.
_LOADED_BYTES, _LOADED_AT_ONCE = 1 << 20, 1024
_MOST_WORKERS = 8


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
        return Samples(
            *(torch.cat([getattr(p, key) for p in parts]) for key in ("inputs", "labels"))
        )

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
        order = torch.randperm(len(self), generator=shuffle).to(
            self.labels.device, non_blocking=True
        )
        sizes = list(map(len, order.split(size))) if isinstance(size, int) else size
        together = max(1, _BLOCK_BYTES * len(sizes) // max(1, self.nbytes))
        return itertools.islice(_gathered(columns, order, sizes, together), skip, None)

    def blocks(self) -> Iterator[Tensor]:
        """Yields all inputs in order, in blocks that take little memory."""
        size = min(_LOADED_AT_ONCE, max(4, _LOADED_BYTES * len(self) // max(1, self.nbytes)))
        return (batch[0] for batch in self.batches(size))

    def _annotations(self) -> list[Tensor]:
        return [self.labels] if self.queries is None else [self.labels, self.queries]


def _gathered(
    columns: list[Tensor], order: Tensor, sizes: list[int], together: int
) -> Iterator[tuple[Tensor, ...]]:
    blocks = [sizes[start : start + together] for start in range(0, len(sizes), together)]
    for block, rows in zip(blocks, order.split(list(map(sum, blocks))), strict=True):
        yield from zip(
            *(column.index_select(0, rows).split(block) for column in columns), strict=True
        )


@dataclass(frozen=True)
class Origin:
    """Where streamed samples are read from."""

    read: Reader
    workers: int | None
    """The number of processes that read ahead. If it is None, `workers_for` chooses."""

    def workers_for(self, device: torch.device) -> int:
        """How many processes read ahead: some for a GPU, which would idle, and none for a CPU."""
        if self.workers is not None:
            return self.workers
        # Without fork, a worker imports the user's script again, which may start another run.
        forks = multiprocessing.get_all_start_methods()[0] == "fork"
        if device.type == "cpu" or not forks or multiprocessing.current_process().daemon:
            return 0
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return max(0, min(_MOST_WORKERS, cores - 1))


class Streamed(Samples):
    """Samples that are read when needed. Only row numbers and labels are held."""

    def __init__(
        self,
        origin: Origin,
        rows: Tensor,
        example: Tensor,
        labels: Tensor,
        queries: Tensor | None = None,
    ) -> None:
        super().__init__(example[:0], labels, queries)
        self.origin, self.rows = origin, rows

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
        return Streamed(self.origin, picked, self.example, self.labels[rows], queries)

    def __add__(self, other: Samples) -> Samples:
        read = _Joined(_reader_of(self), _reader_of(other), len(self))
        return self._through(read, torch.cat([self.labels, other.labels]))

    def __radd__(self, other: Samples) -> Samples:
        read = _Joined(_reader_of(other), _reader_of(self), len(other))
        return self._through(read, torch.cat([other.labels, self.labels]))

    def annotated(self, labels: Tensor, queries: Tensor | None = None) -> Samples:
        """The same stream with other labels and queries."""
        return Streamed(self.origin, self.rows, self.example, labels, queries)

    def changed(self, change: Change) -> Samples:
        """A stream that applies the function to each batch as it is read."""
        return self._through(_Composed(_reader_of(self), change), self.labels)

    def to(self, device: torch.device) -> Samples:
        """A stream whose batches arrive on that device."""
        return Streamed(self.origin, self.rows, self.example.to(device), self.labels.to(device))

    def held(self) -> Samples:
        """Reads all inputs into memory."""
        return Samples(self.inputs, self.labels, self.queries)

    def batches(
        self, size: int | list[int], shuffle: torch.Generator | None = None, skip: int = 0
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yields the same batches as held samples would, reading each in turn."""
        count, device = len(self), self.labels.device
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        wanted = self.rows[order].split(size)[skip:] if count else ()
        loader = DataLoader(
            _Batches(self.origin.read, wanted),
            batch_size=None,
            num_workers=self.origin.workers_for(device) if len(wanted) > 1 else 0,
            pin_memory=device.type == "cuda",
            # Without its own generator, a loader would advance the one that dropout draws from.
            generator=torch.Generator().manual_seed(int(order[0]) if count else 0),
        )
        annotations = [
            column[order.to(device, non_blocking=True)].split(size)[skip:]
            for column in self._annotations()
        ]
        for inputs, *others in zip(started(loader), *annotations, strict=False):
            if isinstance(inputs, InputError):
                raise inputs
            yield inputs.to(device, non_blocking=True), *others

    def _through(self, read: Reader, labels: Tensor) -> Samples:
        origin = Origin(read, self.origin.workers)
        return Streamed(origin, torch.arange(len(labels)), self.example, labels)


@dataclass(frozen=True)
class _Batches(torch.utils.data.Dataset[Tensor | InputError]):
    read: Reader
    rows: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor | InputError:
        try:
            return self.read(self.rows[index])
        except InputError as error:  # raised in a worker, it would come wrapped in a traceback
            return error


@dataclass(frozen=True)
class _Composed:
    first: Change
    then: Change

    def __call__(self, rows: Tensor) -> Tensor:
        return self.then(self.first(rows))


@dataclass(frozen=True)
class _Rows:
    values: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return self.values[rows]


@dataclass(frozen=True)
class _Joined:
    first: Reader
    second: Reader
    boundary: int

    def __call__(self, rows: Tensor) -> Tensor:
        later = rows >= self.boundary
        wanted = (self.first, rows[~later]), (self.second, rows[later] - self.boundary)
        inputs = torch.cat([read(picked) for read, picked in wanted if len(picked)])
        return inputs[later.argsort(stable=True).argsort()]


def _reader_of(samples: Samples) -> Reader:
    if isinstance(samples, Streamed):
        return _Composed(_Rows(samples.rows), samples.origin.read)
    return _Rows(samples.inputs.cpu())
