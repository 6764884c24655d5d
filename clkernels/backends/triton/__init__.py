"""The Triton kernels. Triton itself is imported at the first call, because that takes time."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch


def on_demand(family: str, function: str) -> Callable[..., Any]:
    @functools.cache
    def load() -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{__name__}.{family}"), function)

    return lambda *arguments: load()(*arguments)


@functools.cache
def missing(device: torch.device) -> str | None:
    """What keeps Triton from running on the device, with the remedy; None if nothing does."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed: install the version that your torch asks for"
    if device.type != "cuda":  # the interpreter
        return None
    if not torch.cuda.is_available():
        return "Triton is installed, but torch sees no GPU"
    if not torch.version.cuda or torch.cuda.get_device_capability(device) < (8, 0):
        return f"the Triton kernels need an NVIDIA GPU of sm_80 or later, which {device} is not"
    return _cannot_start()


def _cannot_start() -> str | None:
    """Triton compiles its own link to the driver on first use, and that can fail in many ways."""
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        return (
            f"Triton cannot start ({cause}): it needs a C compiler and Python's headers, such as "
            "Debian's gcc and python3-dev"
        )
    return None
