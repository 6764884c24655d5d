"""Counting the floating-point operations of a block of code, without changing what it computes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from clkernels import torch_private
from clkernels.analysis.flop_formulas import OF_KERNELS, OF_TORCH, Formula
from clkernels.ops import dispatch

_counters: list["FlopCounter"] = []
_hooks = contextlib.ExitStack()
_thread = threading.local()


class FlopCounter:
    """Within `with`, adds the FLOPs of matrix products, convolutions and attention to `total`.

    As in torch's `FlopCounterMode`, a multiply-add is two, backward passes count, and elementwise
    work does not. Unlike that, it leaves every kernel and every bit as they are. A fused op counts
    as its plain formula, and so does attention on the CPU, for which torch's counter has nothing.
    It sees all threads, but no replay of a CUDA graph. Each product takes some microseconds more.

    A counter may be entered again, and within another.
    """

    def __init__(self) -> None:
        self.total = 0

    def __enter__(self) -> "FlopCounter":
        if self in _counters:
            raise RuntimeError("this counter is counting already")
        if not _counters:
            calls = {op: functools.partial(_counted, formula) for op, formula in OF_TORCH.items()}
            _hooks.enter_context(torch_private.around_dense_kernels(calls))
            _hooks.enter_context(dispatch.wrapping_kernels(_counting_kernel))
        _counters.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _counters.remove(self)
        if not _counters:
            _hooks.close()

    @staticmethod
    @contextlib.contextmanager
    def paused(instead: Callable[[], int] = int) -> Iterator[None]:
        """No counter that is counting around the block sees it.

        They add `instead()`, such as what a cached result once took. Without any, it is not called.
        """
        flops = 0
        totals = [(counter, counter.total) for counter in _counters]
        try:
            flops = instead() if totals else 0
            yield
        finally:
            for counter, total in totals:
                counter.total = total + flops


def _counting_kernel(op: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_counted, OF_KERNELS[op], kernel) if op in OF_KERNELS else kernel


def _counted(formula: Formula, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Products within a counted call are part of its formula. The compiler's own are no work."""
    if getattr(_thread, "is_in_call", False) or torch.compiler.is_compiling():
        return call(*args, **kwargs)
    _thread.is_in_call = True
    try:
        result = call(*args, **kwargs)
    finally:
        _thread.is_in_call = False
    flops = 2 * formula(result, *args)
    for counter in _counters:
        counter.total += flops
    return result
