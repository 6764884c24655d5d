"""Quick answers about lists of plain tensors: contiguous fp32 on the CPU, and not empty.

Reading a tensor's properties through DLPack takes C++ a tenth of the time that it takes Python.
For any other tensor, or without the compiled module, the answer is False or None. That means
"not known": the caller then looks for itself.
"""

import functools
from collections.abc import Callable
from typing import Any

from clkernels import torch_private
from clkernels.backends.native import modules


def _bound(name: str) -> Callable[..., Any]:
    try:
        function = getattr(modules.load("cpu"), f"survey_{name}")
        return functools.partial(function, torch_private.dlpack_exchange_api())
    except (ImportError, AttributeError):
        return lambda *_: None


plain: Callable[..., bool | None] = _bound("plain")
"""(*lists): whether all of their tensors are plain."""
alike: Callable[..., bool | None] = _bound("alike")
"""(*lists): whether they all have the shapes of the first."""
shapes: Callable[..., list[tuple[int, ...]] | None] = _bound("shapes")
"""(tensors): the shape of each."""
apart: Callable[..., bool | None] = _bound("apart")
"""(written, *lists): whether all are contiguous, of any dtype, and none of the first so many
lists shares memory with another."""
lists = _bound("lists")
"""(*operands): what `table.lists` returns."""
