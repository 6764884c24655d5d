"""Eager calls of the smallest ops on the CPU, checked and run in one call to C++.

On a small model, the dispatcher and the checks in Python take several times as long as these
kernels. Each function takes only ordinary arguments. For all others it writes nothing and returns
None, and the caller then calls the op.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.backends.native import modules
from clkernels.backends.native.table import DTYPE_CODES


def _compiled() -> Any:
    try:
        exchange = torch_private.dlpack_exchange_api()
        return modules.load("cpu").Shortcuts(exchange, Tensor, nn.Parameter)
    except (ImportError, AttributeError):
        return None


_COMPILED = _compiled()


def may_take(tensor: object) -> bool:
    """Whether a call on this tensor may skip the dispatcher, because nothing is watching it."""
    return (
        not torch.compiler.is_compiling()
        and _COMPILED is not None
        and not torch_private.ops_are_intercepted()
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu  # type: ignore[attr-defined]
    )


def assemble_batch(
    images: list[Tensor],
    rows: Sequence[Tensor | None],
    mean: Tensor | None,
    std: Tensor | None,
    padding: int,
    flip: bool,
    rng: Tensor | None,
    dtype: torch.dtype,
    memory_format: torch.memory_format,
) -> Tensor | None:
    if type(padding) is not int or type(flip) is not bool or dtype not in DTYPE_CODES:
        return None
    allocate = functools.partial(torch.empty, dtype=dtype, memory_format=memory_format)
    options = padding, flip, rng, DTYPE_CODES[dtype], allocate, torch.get_num_threads()
    batch = _COMPILED.assemble(images, list(rows), mean, std, *options)
    if batch is not None and rng is not None and (padding or flip):
        torch.autograd.graph.increment_version(rng)
    return batch


def reservoir_update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> bool | None:
    if not _COMPILED.update(stores, values, state):
        return None
    torch.autograd.graph.increment_version([*stores, state])
    return True


def reservoir_draw(state: Tensor, capacity: int, count: int) -> Tensor | None:
    if count < 1 or not _COMPILED.draw(state, capacity, rows := state.new_empty(count)):
        return None
    torch.autograd.graph.increment_version(state)
    return rows


def multi_add_(ys: list[Tensor], xs: list[Tensor], alpha: float | Tensor) -> bool | None:
    if type(alpha) is Tensor and alpha.is_cpu and not alpha.dim():
        alpha = alpha.item()
    if type(alpha) is not float or not _COMPILED.add(ys, xs, alpha, torch.get_num_threads()):
        return None
    torch.autograd.graph.increment_version(ys)
    return True
