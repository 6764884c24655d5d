"""An optimizer's state as a parameter grows: old entries are kept, and new ones start afresh."""

import torch
from torch import Tensor

from clkernels import torch_private
from clkernels.ops.layout import padded


def pad_state(optimizer: torch.optim.Optimizer, param: Tensor) -> None:
    """Brings momentum and its like to the shape of a parameter that may have grown."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner  # a wrapper, such as `Refresh`
    if isinstance(optimizer, torch.optim.LBFGS):
        return _restart(optimizer)
    state = optimizer.state.get(param, {})
    for key, value in state.items():
        if not isinstance(value, Tensor) or not value.dim():
            continue
        # Adafactor keeps one statistic for each row and one for each column.
        words = key.split("_") if isinstance(key, str) else []
        shape = param.shape
        if "row" in words or ("col" in words and param.dim() > 2):
            shape = param.shape[:1] + value.shape[1:]
        elif "col" in words:
            continue
        fits = value.dim() == len(shape) and all(map(int.__le__, value.shape, shape))
        if fits and value.shape != shape:
            like = param if shape == param.shape else param.new_empty(shape)
            state[key] = torch.full_like(like, _start_of(optimizer, param, key), dtype=value.dtype)
            state[key][tuple(map(slice, value.shape))] = value
    return None


def _start_of(optimizer: torch.optim.Optimizer, param: Tensor, key: str) -> float:
    """What the optimizer fills this entry with at its first step."""
    if isinstance(optimizer, torch.optim.Rprop) and key == "step_size":
        groups = (g for g in optimizer.param_groups if any(p is param for p in g["params"]))
        return float(next(groups)["lr"])
    if isinstance(optimizer, torch.optim.Adagrad):
        return optimizer.defaults["initial_accumulator_value"]
    return 0.0


def _restart(optimizer: torch.optim.LBFGS) -> None:
    """Its history is of flat vectors of all parameters, and is dropped if their size changed."""
    torch_private.forget_flat_size(optimizer)
    params = optimizer.param_groups[0]["params"]
    direction = optimizer.state.get(params[0], {}).get("d")
    if direction is not None and len(direction) != sum(param.numel() for param in params):
        optimizer.state.clear()


def pad_all_state(optimizer: torch.optim.Optimizer) -> None:
    """After loading a state that may have been saved before a parameter grew."""
    for param in list(optimizer.state):
        if isinstance(param, Tensor) and not torch.nn.parameter.is_lazy(param):
            pad_state(optimizer, param)


@torch.no_grad()
def grow_rows(param: Tensor, rows: int, optimizer: torch.optim.Optimizer | None) -> None:
    """Adds rows of zeros. The parameter stays the same object."""
    old = param.detach()
    param.grad = None
    # This works even while an old loss keeps its graph alive.
    param.set_(padded(old, old.new_empty(rows, *old.shape[1:])))  # type: ignore[call-overload]
    if optimizer is not None:
        pad_state(optimizer, param)
