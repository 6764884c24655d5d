"""Every feature through every interface, each beside its floor: python -m bench.gaps"""

import time
from collections.abc import Callable
from typing import NamedTuple


class Gap(NamedTuple):
    """One row. The times are the process's CPU time on one thread."""

    input: str
    seconds: float
    floor_seconds: float
    floor: str
    """What the floor does."""


def seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
