"""Running a model in its own precision after accelerate has wrapped it in autocast."""

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn


@contextlib.contextmanager
def without_accelerates_autocast(model: nn.Module) -> Iterator[None]:
    """A mixed-precision `Trainer` leaves such a wrapper. In fp16, unscaled gradients underflow."""
    wrapped = {
        module: vars(module)["forward"]
        for module in model.modules()
        if _casts(vars(module).get("forward"))
    }
    for module, forward in wrapped.items():
        plain = forward
        while _casts(plain):  # each trainer adds a conversion of the outputs around an autocast
            plain = plain.__wrapped__.model_forward.__wrapped__
        is_method = isinstance(forward, MethodType)
        vars(module)["forward"] = MethodType(plain, module) if is_method else plain
    try:
        yield
    finally:
        for module, forward in wrapped.items():
            vars(module)["forward"] = forward


def _casts(forward: Any) -> bool:
    converter = getattr(forward, "__wrapped__", None)
    return type(converter).__name__ == "ConvertOutputsToFp32"
