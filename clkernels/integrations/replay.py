"""An equal share of each ended task's samples, and batches drawn from them."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from clkernels.integrations import collating
from clkernels.integrations.batch_memory import BatchMemory, Entry, by_form


class Replay:
    """Holds at most `samples` of the ended tasks. What a small task leaves goes to the others."""

    def __init__(self, samples: int, tasks: Iterable[Iterable[Entry]] = ()) -> None:
        self.samples = samples
        whole = [BatchMemory(samples, entries) for entries in tasks]
        shares = equal_shares([memory.size for memory in whole], samples)
        self.tasks = [BatchMemory(n, memory.held) for n, memory in zip(shares, whole, strict=True)]
        forms = by_form(entry for memory in self.tasks for entry in memory.held)
        # Each form stands here once for each of its pieces, so all pieces are drawn equally often.
        self._forms = [alike for alike in forms for _ in alike]

    def __bool__(self) -> bool:
        return bool(self._forms)

    def next_share(self) -> int:
        """The most samples that one more task could keep."""
        sizes = [*(memory.size for memory in self.tasks), self.samples]
        return equal_shares(sizes, self.samples)[-1]

    def draw(self, size: int, draws: random.Random, pad_token: int) -> Any:
        """A batch of up to so many different samples."""
        if len(alike := draws.choice(self._forms)) == 1:
            return alike[0]
        return collating.joined(draws.sample(alike, min(size, len(alike))), pad_token)


def equal_shares(sizes: Sequence[int], total: int) -> list[int]:
    """As equal as the sizes allow. Earlier tasks get what does not divide."""
    shares = [0] * len(sizes)
    while total and (wanting := [task for task, size in enumerate(sizes) if shares[task] < size]):
        each = max(1, total // len(wanting))
        for task in wanting:
            given = min(each, sizes[task] - shares[task], total)
            shares[task], total = shares[task] + given, total - given
    return shares
