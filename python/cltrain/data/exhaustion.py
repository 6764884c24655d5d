"""Errors for running out of memory, which give the size asked for and the option to lower."""

import contextlib
import re
from collections.abc import Iterator

import torch

from cltrain.errors import RunError

_SIZE = re.compile(r"to allocate ([\d.]+) (bytes|\w+B)", re.IGNORECASE)


class OutOfMemoryError(RunError, torch.OutOfMemoryError):
    """The run asked for more memory than there is. Its checkpoints are intact."""


@contextlib.contextmanager
def needing_memory(work: str, remedy: str) -> Iterator[None]:
    """Turns running out of memory within the block into an error that names `work` and `remedy`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise_if_exhausted(error, work, remedy)
        raise


def raise_if_exhausted(error: BaseException, work: str, remedy: str) -> None:
    """Raises `OutOfMemoryError` if `error` means that memory ran out, and otherwise returns."""
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if isinstance(error, RunError) or not (exhausted or "DefaultCPUAllocator" in str(error)):
        return
    size = "more than is free"
    if found := _SIZE.search(str(error)):
        size = in_units(int(found[1])) if found[2] == "bytes" else " ".join(found.groups())
    raise OutOfMemoryError(f"out of memory: {work} asked for {size}. {remedy}") from error


def in_units(size: int) -> str:
    """A number of bytes as text in MiB or GiB."""
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
