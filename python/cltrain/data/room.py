"""How much data may be held in memory."""

import os

import torch

from cltrain.config import limits
from cltrain.data.exhaustion import in_units
from cltrain.errors import InputError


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
