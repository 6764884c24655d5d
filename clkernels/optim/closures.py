"""Running a closure whose gradients must be those of one pass alone."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from clkernels import torch_private

Closure = Callable[[], Any]


def run_afresh(closure: Closure, params: Iterable[Tensor]) -> Any:
    """Raises if the closure's backward pass adds to gradients that were there before it."""
    watched = next((param for param in params if param.grad is not None), None)
    if watched is None or (old := watched.grad) is None:
        return closure()
    version, accumulated = torch_private.version_of(old), []

    def look(_gradient: Tensor) -> None:
        if watched.grad is old and torch_private.version_of(old) == version:
            accumulated.append(bool(old.to_dense().any()))

    with watched.register_hook(look):
        loss = closure()
    if any(accumulated):
        raise RuntimeError(
            "the closure added to earlier gradients, but Refresh must repeat the whole batch. Zero "
            "the gradients in the closure, and accumulate over all micro-batches within it. Under "
            "Lightning or transformers, gradient accumulation needs clkernels.integrations"
        )
    return loss
