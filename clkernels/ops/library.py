"""Registering ops in `torch.ops.clkernels`, and passing scalars to them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels import torch_private

# `Library` dispatches in a third of the time that `custom_op` takes.
LIBRARY = torch.library.Library("clkernels", "DEF")


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Any:
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"clkernels::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.clkernels, name).default


def define_gradient(
    op: Any, run: Callable[..., Any], function: type[torch.autograd.Function]
) -> None:
    """`function.forward(ctx, call, *arguments)` gets the op's results from `call(*arguments)`.

    `torch.library.register_autograd` would do, but its own work takes as long as a small loss.
    """

    def redispatch(*arguments: Any) -> Any:
        with torch_private.below_autograd():
            return op(*arguments)

    calls: dict[int, Callable[..., Any]] = {}

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        if (code := keys.raw_repr()) not in calls:
            # With no tracer, mode or subclass left, the dispatcher would only come back to `run`.
            following = torch_private.key_after_autograd(keys)
            calls[code] = run if following in ("CPU", "CUDA") else redispatch
        if _may_differentiate(arguments):
            return function.apply(calls[code], *arguments)
        return calls[code](*arguments)

    LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)


def _may_differentiate(arguments: Sequence[Any]) -> bool:
    """Forward mode counts too: `Function.apply` refuses it, where a plain call would ignore it."""
    return (
        torch.is_grad_enabled() and torch_private.any_requires_grad(*arguments)
    ) or torch_private.in_forward_mode()


def without_grad(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inside an op it is nearly always off already, and `torch.no_grad` is slow to enter."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    with torch.no_grad():
        return function(*arguments)


def savable(*tensors: Tensor | None) -> list[Tensor | None]:
    """A frozen network often runs in inference mode, whose tensors autograd refuses to keep."""
    return [t.clone() if t is not None and t.is_inference() else t for t in tensors]


def plain_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Differentiates an op's reference: for the gradients that are too rare to have a kernel."""
    if not any(needed):
        return [None] * len(needed)
    again = torch.is_grad_enabled()  # a second derivative may follow
    with torch.enable_grad():
        # Views, so that a tensor passed twice gets each of its two gradients once.
        inputs = [
            (t.view_as(t) if again else t.detach().requires_grad_()) if wanted else t
            for t, wanted in zip(inputs, needed, strict=True)
        ]
        leaves = list(itertools.compress(inputs, needed))
        with torch.autocast(grad.device.type, enabled=False):
            grads = iter(
                torch.autograd.grad(
                    function(*inputs), leaves, grad, create_graph=again, materialize_grads=True
                )
            )
    return [next(grads) if wanted else None for wanted in needed]


def as_scalar(name: str, value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        _refuse_tangents(name, [value])
        return value
    if torch.compiler.is_compiling():
        # Unlike `torch.tensor`, a product keeps the value out of the compiled graph.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    try:
        # A tracer must see the tensor being made.
        return (_scalar if torch_private.dispatch_modes() else _remembered_scalar)(value)
    except TypeError:
        raise TypeError(f"{name} must be a number or a tensor, not {value!r}") from None


def _scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


# Making two scalars afresh is a twentieth of a small loss's time. No op writes to them.
_remembered_scalar = functools.lru_cache(maxsize=64)(_scalar)


def as_list(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Names what the dispatcher would refuse with a message about schemas."""
    if isinstance(tensors, Tensor):
        raise TypeError(f"{name} must be a list of tensors, not one tensor")
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}[{index}] must be a tensor, not {type(tensor).__name__}")
    _refuse_tangents(name, listed)
    return listed


def _refuse_tangents(name: str, tensors: list[Tensor]) -> None:
    """An op without a forward derivative would drop a tangent, which reads as a derivative of 0."""
    if torch_private.in_forward_mode() and any(
        torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            f"{name} has a tangent, but this op has no forward-mode derivative, as torch.func.jvp "
            "needs: use reverse mode, or its formula in plain torch"
        )
