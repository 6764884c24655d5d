"""When a kernel may take the place of one of torch's own functions, such as `F.linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.ops.dispatch import Kernels

_PLAIN = Tensor, nn.Parameter


def are_plain(*tensors: Tensor | None, dtype: torch.dtype = torch.float32) -> bool:
    """Whether these are ordinary CPU tensors of the dtype, in a call that nothing is watching.

    Whatever watches or rewrites a call, as autocast, a tracer, `torch.func` or the Fisher's taps
    do, knows torch's function and not ours.
    """
    if torch_private.calls_are_watched() or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _PLAIN
            and tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and not tensor.is_neg()
            and torch_private.has_storage(tensor)
            and tensor.data_ptr()  # The memory of a sharded weight may have been freed.
        ):
            return False
    return True


def call(
    op: Any, gradient: type[torch.autograd.Function], kernel: Callable[..., Any], *arguments: Any
) -> Any:
    """An eager call with checked, plain arguments. It skips the dispatcher, unless it is profiled.

    With the caches cold after a layer's kernel, the op's own way takes as long as a small layer.
    """
    if torch_private.is_profiling():
        return op(*arguments)
    if torch.is_grad_enabled() and torch_private.any_requires_grad(*arguments):
        return gradient.apply(kernel, *arguments)
    return kernel(*arguments)


def stays_direct(kernels: Kernels, *tensors: Tensor | None) -> bool:
    """Whether the backward pass of such a call may skip the dispatcher too."""
    return are_plain(*tensors) and not torch_private.is_profiling() and kernels.serves_cpu()


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether a second derivative may follow, or the gradient is a Jacobian's batch of them."""
    return torch.is_grad_enabled() or not torch_private.has_storage(grad)


def is_compiled_on_cpu(tensor: Tensor) -> bool:
    """Whether the compiler is tracing a call that should stay our op. An export gets torch's."""
    return tensor.is_cpu and not (torch_private.is_exporting() or torch.is_autocast_enabled("cpu"))
