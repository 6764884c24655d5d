"""The replay memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.memory_limits import raise_if_exhausted
from cltrain.data.samples import Samples
from cltrain.distributed import Ranks
from cltrain.errors import InputError
from cltrain.options import limits
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Pick, Source


class Memory:
    """The samples that a method replays. They are stored as they came, and augmented on replay.

    `labels`, `logits` and `joined` are sources for terms, and each draws a batch of its own.
    """

    def __init__(
        self, capacity: int, replay_size: int, seed: int, ranks: Ranks, per_class: int | None = None
    ) -> None:
        # The buffer takes room only as it fills.
        capacity = capacity if per_class is None else min(per_class * limits.CLASSES, 1 << 30)
        self.capacity, self.per_class = capacity, per_class
        self.replay_size = replay_size
        self.buffer = ck.nn.ReplayBuffer(capacity, generator=torch.Generator().manual_seed(seed))
        self.ranks = ranks
        self.is_reservoir = False
        """Whether `offer` stores the samples, because the method or a plug-in sets `stores`."""
        self.keeps_logits = False
        self.is_open = True
        """Whether `add` stores anything. Of several steps on one batch, only the last does."""
        self.old_only = False
        """Whether it notes the task in which each sample came, and replays only earlier ones."""
        self.task = 0
        """How many tasks came before the current one."""

    def __len__(self) -> int:
        return len(self.buffer)

    def room(self, classes: int) -> int:
        """How many samples a class-balanced memory may hold of so many classes."""
        return self.capacity if self.per_class is None else self.per_class * classes

    def expect(self, sources: list[Source]) -> None:
        """Notes the sources of the terms, which tell whether logits must be stored."""
        self.keeps_logits |= self.logits in sources

    def offer(self, step: Step, logits: Tensor) -> None:
        """Adds a step's new samples if the memory is a reservoir. Every rank adds all of them."""
        if not self.is_reservoir:
            return
        stored, columns = step.stored, self.buffer.columns
        if "logits" in columns if columns else self.keeps_logits:
            logits = self.ranks.whole(logits, len(stored)) if step.is_shared else logits
            self.add(stored.inputs, stored.labels, logits=logits)
        else:
            self.add(stored.inputs, stored.labels)

    def add(self, inputs: Tensor, labels: Tensor, **more: Tensor) -> None:
        """Adds stored samples to the reservoir, which holds each with the same probability."""
        if self.is_open:
            self._store(inputs, labels, more)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Within the block, `add` and `offer` store nothing."""
        self.is_open = False
        try:
            yield
        finally:
            self.is_open = True

    def _store(self, inputs: Tensor, labels: Tensor, more: dict[str, Tensor]) -> None:
        if self.old_only:
            more = more | {"task": torch.full_like(labels, self.task)}
        try:
            self.buffer.add(inputs, labels, **more)
        except RuntimeError as error:
            raise_if_exhausted(error, "the replay memory", "Lower --buffer-size")
            raise

    def samples(self) -> Samples:
        """All samples that it holds. It must hold some."""
        return Samples(self.buffer.columns["inputs"], self.buffer.columns["labels"])[: len(self)]

    def replace(self, samples: Samples) -> None:
        """Holds these samples and no others, for a method that sets `fills_memory`."""
        inputs = samples.inputs
        self.buffer.clear()
        self.buffer.reserve(len(samples))
        self._store(inputs, samples.labels, {})

    def widen_logits(self, classes: int, *, like_others: bool = False) -> None:
        """Pads the stored logits with zeros, which is what a head's new rows would have given.

        Rows that are `like_others` would have given what a wrong class has: the sample's median.
        """
        if (logits := self.buffer.columns.get("logits")) is not None:
            wider = self.buffer.columns["logits"] = F.pad(logits, (0, classes - logits.shape[1]))
            if like_others:
                middle = (logits.shape[1] - 1) // 2
                wider[:, logits.shape[1] :] = logits.sort(1).values[:, middle, None]

    def labels(self, _new: Pick) -> list[Pick]:
        """The source of replayed samples with their labels."""
        return self._draw(None)

    def logits(self, _new: Pick) -> list[Pick]:
        """The source of replayed samples whose `targets` are their stored logits."""
        return self._draw("logits")

    def joined(self, new: Pick) -> list[Pick]:
        """The source of the new samples followed by replayed ones, as one batch."""
        return [new, *self._draw(None)]

    def draw(self, count: int) -> list[Pick]:
        """As `labels`, but up to so many samples. A `graph_key` then needs `available(count)`."""
        return self._draw(None, count)

    def available(self, count: int) -> int:
        """How many samples `draw(count)` would give."""
        return 0 if self.old_only and not self.task else self.buffer.available(count)

    def state_dict(self) -> dict[str, Any]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state)

    def _draw(self, target: str | None, count: int | None = None) -> list[Pick]:
        columns = self.buffer.columns
        if not columns or (self.old_only and not self.task):
            return []
        among = columns["task"] < self.task if self.old_only else None
        rows = self.buffer.draw(self.replay_size if count is None else count, among)
        if not rows.shape[0]:
            return []
        if target is not None and target not in columns:
            raise InputError(
                "a term replays memory.logits, but the memory holds none. They are stored by the "
                "default `record` of a method with `stores_logits = True`"
            )
        labels = columns["labels"].index_select(0, rows)
        targets = labels if target is None else columns[target].index_select(0, rows)
        return [Pick(columns["inputs"], rows, labels, targets)]
