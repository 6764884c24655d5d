"""The replay memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cltrain.data.dataset import Samples
from cltrain.data.transform import Transform
from cltrain.strategies.objective import Batch


class Memory:
    """A reservoir: each sample seen so far is held with the same probability.

    Samples are stored as they came and augmented on replay. `labels`, `logits` and `joined` are
    sources for terms; each call draws a batch of its own.
    """

    def __init__(self, capacity: int, replay_size: int, transform: Transform, seed: int) -> None:
        self.capacity = capacity
        self.replay_size = replay_size
        self.transform = transform
        self.seen = 0
        self.columns: dict[str, Tensor] = {}
        self._random = np.random.default_rng(seed)

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def add(self, **columns: Tensor) -> None:
        count = len(columns["inputs"])
        numbers = np.arange(self.seen, self.seen + count)
        slots = np.where(numbers < self.capacity, numbers, self._random.integers(numbers + 1))
        self.seen += count
        # Where two samples draw one slot the later wins, as it would one at a time.
        kept = {slot: row for row, slot in enumerate(slots.tolist()) if slot < self.capacity}
        if not kept:
            return
        places, rows = torch.tensor([list(kept), list(kept.values())]).to(columns["inputs"].device)
        for name, values in columns.items():
            self._room_for(name, values).index_copy_(0, places, values.index_select(0, rows))

    def samples(self) -> Samples:
        return Samples(self.columns["inputs"], self.columns["labels"])[: len(self)]

    def replace(self, samples: Samples) -> None:
        """For a method that chooses what to keep by itself."""
        self.seen, self.columns = len(samples), {"inputs": samples.inputs, "labels": samples.labels}

    def labels(self, _new: Batch) -> Batch | None:
        return self._draw("labels")

    def logits(self, _new: Batch) -> Batch | None:
        return self._draw("logits")

    def joined(self, new: Batch) -> Batch:
        """The new samples, then replayed ones, as one batch."""
        old = self._draw("labels")
        return new if old is None else Batch.joined([new, old])

    def state_dict(self) -> dict[str, Any]:
        columns = {name: values[: len(self)].clone() for name, values in self.columns.items()}
        return {"seen": self.seen, "columns": columns, "random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen = state["seen"]
        self.columns = {name: values.clone() for name, values in state["columns"].items()}
        self._random.bit_generator.state = state["random"]

    def _room_for(self, name: str, values: Tensor) -> Tensor:
        """A column doubles as it fills, so a capacity far above the data costs nothing."""
        column = self.columns.get(name, values[:0])
        if len(column) < len(self):
            missing = min(2 * len(self), self.capacity) - len(column)
            column = torch.cat([column, values.new_zeros(missing, *values.shape[1:])])
        self.columns[name] = column
        return column

    def _draw(self, target: str) -> Batch | None:
        if len(self) == 0:
            return None
        chosen = self._random.choice(len(self), min(self.replay_size, len(self)), replace=False)
        rows = torch.from_numpy(chosen).to(self.columns["inputs"].device)
        inputs = self.transform.augmented(self.columns["inputs"].index_select(0, rows))
        labels, targets = (self.columns[name].index_select(0, rows) for name in ("labels", target))
        return Batch(inputs, labels, targets)
