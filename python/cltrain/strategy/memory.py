"""The replay memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.exhaustion import raise_if_exhausted
from cltrain.data.samples import Samples
from cltrain.strategy.terms import Pick


class Memory:
    """Samples are stored as they came, and augmented on replay.

    `labels`, `logits` and `joined` are sources for terms; each call draws a batch of its own.
    """

    def __init__(self, capacity: int, replay_size: int, seed: int) -> None:
        self.capacity = capacity
        self.replay_size = replay_size
        self.buffer = ck.nn.ReplayBuffer(capacity, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.buffer)

    def add(self, inputs: Tensor, labels: Tensor, **more: Tensor) -> None:
        try:
            self.buffer.add(inputs, labels, **more)
        except RuntimeError as error:
            raise_if_exhausted(error, "the replay memory", "Lower --buffer-size")
            raise

    def samples(self) -> Samples:
        return Samples(self.buffer.columns["inputs"], self.buffer.columns["labels"])[: len(self)]

    def replace(self, samples: Samples) -> None:
        """For a method that chooses what to keep by itself."""
        inputs = samples.inputs
        self.buffer.clear()
        self.buffer.reserve(len(samples))
        self.add(inputs, samples.labels)

    def widen_logits(self, classes: int) -> None:
        """A head's new rows start at zero, and so would their logits have been."""
        if (logits := self.buffer.columns.get("logits")) is not None:
            self.buffer.columns["logits"] = F.pad(logits, (0, classes - logits.shape[1]))

    def labels(self, _new: Pick) -> list[Pick]:
        return self._draw(None)

    def logits(self, _new: Pick) -> list[Pick]:
        return self._draw("logits")

    def joined(self, new: Pick) -> list[Pick]:
        """The new samples, then replayed ones, as one batch."""
        return [new, *self._draw(None)]

    def state_dict(self) -> dict[str, Any]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state)

    def _draw(self, target: str | None) -> list[Pick]:
        columns = self.buffer.columns
        if not columns or not (rows := self.buffer.draw(self.replay_size)).shape[0]:
            return []
        labels = columns["labels"].index_select(0, rows)
        targets = labels if target is None else columns[target].index_select(0, rows)
        return [Pick(columns["inputs"], rows, labels, targets)]
