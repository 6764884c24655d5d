"""Keeping the memory of one step's activations for the next step, on the CPU."""

import contextlib
import contextvars
import ctypes
import os
import platform
from collections.abc import Iterator

# The parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# glibc itself raises its thresholds as far as this and twice this, until either one is set.
_LARGEST_IN_HEAP = 32 << 20
_NEVER = 2**31 - 1

IN_OWN_PROCESS = contextvars.ContextVar("in_own_process", default=False)
"""Whether the process is ours. glibc's own tuning cannot be switched on again, so a run leaves
the allocator of a user's program alone."""


@contextlib.contextmanager
def owning_process() -> Iterator[None]:
    """Within the block, runs may tune the allocator. It is for the command and for its workers."""
    token = IN_OWN_PROCESS.set(True)
    try:
        yield
    finally:
        IN_OWN_PROCESS.reset(token)


@contextlib.contextmanager
def keeping_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Within the block, glibc does not give the free end of its heap back to the system.

    It would do so after every step, and the next step would pay a page fault for each 4 kB. A user
    who has tuned the allocator keeps those settings.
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
