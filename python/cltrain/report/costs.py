"""What the runs cost: their time, compute and memory."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from cltrain.store.results import Estimate, estimate


class Cost(NamedTuple):
    """A key of `results.json`, with the title and the unit in which a report shows it."""

    key: str
    title: str
    unit: float

    def of(self, outcomes: Iterable[dict[str, Any]]) -> Estimate:
        """The mean over some runs, with enough digits to tell small ones from zero."""
        mean = estimate(outcome.get(self.key) for outcome in outcomes).mean
        if not mean:
            return Estimate(mean, None, 1)
        mean /= self.unit
        return Estimate(mean, None, min(6, max(1, -math.floor(math.log10(mean)))))


COSTS = {
    "time": Cost("train_seconds", "Time (s)", 1),
    "memory": Cost("state_bytes", "Memory (MiB)", 2**20),
    "flops": Cost("flops", "Compute (GFLOP)", 1e9),
    "peak-memory": Cost("peak_memory_bytes", "Peak memory (MiB)", 2**20),
}
"""By their names in --table.metrics."""
