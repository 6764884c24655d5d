"""What a run asks of its process: a heap that keeps its memory, and signals that wait."""

import contextlib
import ctypes
import os
import platform
import signal
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any

# The parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# glibc itself raises its thresholds as far as this and twice this, until either one is set.
_LARGEST_IN_HEAP = 32 << 20
_NEVER = 2**31 - 1


@contextlib.contextmanager
def keeping_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Within the block, glibc does not give the free end of its heap back to the system.

    It would do so after every step, and the next step would pay a page fault for each 4 kB. A user
    who has tuned the allocator keeps those settings. glibc's own tuning cannot be switched on
    again, so only the command and its workers enable this.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not enabled or tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_IN_HEAP)


class DeferredSignals:
    """When the block ends, the signal takes its usual course. A second Ctrl-C does not wait."""

    def __init__(self, *, enabled: bool) -> None:
        self.received: int | None = None
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        for number in (signal.SIGINT, signal.SIGTERM):
            if self._enabled and signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if self.received is not None and (kind is None or issubclass(kind, KeyboardInterrupt)):
            signal.raise_signal(self.received)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
