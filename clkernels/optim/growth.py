"""State that follows a parameter as it grows: old entries are kept, and new ones start at zero."""

import torch
from torch import Tensor

from clkernels.ops.layout import padded


def pad_state(optimizer: torch.optim.Optimizer, param: Tensor, old_shape: torch.Size) -> None:
    """Pads momentum and its like, after `param` has grown from `old_shape`."""
    state = optimizer.state.get(param, {})
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == old_shape:
            state[key] = padded(value, param)


@torch.no_grad()
def grow_rows(param: Tensor, rows: int, optimizer: torch.optim.Optimizer | None) -> None:
    """Adds rows of zeros. The parameter stays the same object."""
    old = param.detach()
    param.grad = None
    # This works even while an old loss keeps its graph alive.
    param.set_(padded(old, old.new_empty(rows, *old.shape[1:])))  # type: ignore[call-overload]
    if optimizer is not None:
        pad_state(optimizer, param, old.shape)
