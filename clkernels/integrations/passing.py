"""What is kept of a task's samples while they are trained on."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from clkernels import distributed
from clkernels.integrations import collating
from clkernels.integrations.batch_memory import BatchMemory
from clkernels.integrations.storable import decoded, encoded


class Passing:
    """One memory for each purpose. Later epochs would only offer the same samples again.

    Args:
        sizes: for each purpose, how many samples to keep.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.memories = {purpose: BatchMemory(size) for purpose, size in sizes.items()}
        self.batches = 0
        """How many each rank has offered."""
        self.batch_size = 1
        """That of the first."""

    def offer(self, batches: Sequence[Any], draws: random.Random, epoch: int | None) -> None:
        """`epoch` is the number of batches in one, if that is known."""
        for batch in batches if self.memories else ():
            if epoch is not None and self.batches >= epoch:
                return
            if not self.batches:
                encoded(batch)  # What cannot be stored should fail now, not at a checkpoint.
                self.batch_size = sum(collating.pieces_of(batch).sizes)
            self.batches += 1
            for memory in self.memories.values():
                memory.offer(batch, draws)

    def share(self, group: distributed.Group) -> None:
        for memory in self.memories.values() if group is not None else ():
            memory.share(group)

    def state_dict(self) -> dict[str, Any]:
        memories = {name: (kept.samples, kept.held) for name, kept in self.memories.items()}
        return {"counts": (self.batches, self.batch_size), "memories": encoded(memories)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.batches, self.batch_size = state["counts"]
        self.memories = {k: BatchMemory(*kept) for k, kept in decoded(state["memories"]).items()}
