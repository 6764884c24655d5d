"""Running out of memory, told with the size that was asked for and the option to lower."""

import contextlib
import re
from collections.abc import Iterator

import torch

from cltrain.errors import RunError

_SIZE = re.compile(r"to allocate ([\d.]+) (bytes|\w+B)", re.IGNORECASE)


class OutOfMemoryError(RunError, torch.OutOfMemoryError):
    """The run asked for more memory than there is. Its checkpoints are as they were."""


@contextlib.contextmanager
def needing_memory(work: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise_if_exhausted(error, work, remedy)
        raise


def raise_if_exhausted(error: BaseException, work: str, remedy: str) -> None:
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if isinstance(error, RunError) or not (exhausted or "DefaultCPUAllocator" in str(error)):
        return
    size = "more than is free"
    if found := _SIZE.search(str(error)):
        size = in_units(int(found[1])) if found[2] == "bytes" else " ".join(found.groups())
    raise OutOfMemoryError(f"out of memory: {work} asked for {size}. {remedy}") from error


def in_units(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
