"""How much data may be held in memory, and the errors for running out of it."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

from cltrain.errors import InputError, RunError
from cltrain.options import limits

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


def memory_of(device: torch.device) -> int:
    """The total memory of a device, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return limits.UNPACKED_BYTES
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def streams(asked: bool | None, size: int, device: torch.device) -> bool:
    """Whether to stream data of this size, unless the user has chosen.

    Held data may take a quarter of the memory, because a method may copy it and training needs
    some.
    """
    return 4 * size > memory_of(device) if asked is None else asked


def check_unpacked(name: object, size: int) -> None:
    """Refuses an archive whose contents are past the limit, or would not fit in memory."""
    if size > (most := min(limits.UNPACKED_BYTES, memory_of(torch.device("cpu")))):
        raise InputError(
            f"{name} unpacks to {in_units(size)}, and the limit here is {in_units(most)}: give the "
            "images as a folder or a manifest, which can be streamed"
        )
