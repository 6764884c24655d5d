"""The quadratic penalty of EWC, over a whole parameter list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import penalty as native
from clkernels.backends.reference import penalty as reference
from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import LIBRARY, as_list, as_scalar, define, savable

_BACKENDS = implementations(reference.penalize, native.cpu, native.cuda)
_KERNELS = {name: Kernels(f"quadratic_penalty{name}", _BACKENDS) for name in ("", "_", "_backward")}
Tensors = list[Tensor]


def quadratic_penalty(
    params: Sequence[Tensor],
    anchors: Sequence[Tensor],
    fishers: Sequence[Tensor],
    *,
    weight: float | Tensor = 1.0,
) -> Tensor:
    """weight·Σ F·(θ − θ*)², as a term of the loss: a scalar in fp32 (fp64 from fp64 input).

    Args:
        params: the tensors θ, on one device.
        anchors, fishers: θ* and F, of the same shapes.
        weight: it gets no gradient.
    """
    return _VALUE(*_lists(params, anchors, fishers), as_scalar("weight", weight))


def quadratic_penalty_(
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    anchors: Sequence[Tensor],
    fishers: Sequence[Tensor],
    *,
    weight: float | Tensor = 1.0,
) -> Tensor:
    """Adds the gradient of `quadratic_penalty` to `grads` and returns its value, in one pass.

    16-bit gradients are rounded to the nearest value.
    """
    with torch.no_grad():
        lists = as_list("grads", grads), *_lists(params, anchors, fishers)
        return _ADD(*lists, as_scalar("weight", weight))


def _lists(*lists: Sequence[Tensor]) -> list[Tensors]:
    return list(map(as_list, ("params", "anchors", "fishers"), lists))


def _penalize(
    op: str, grads: Tensors, params: Tensors, anchors: Tensors, fishers: Tensors, weight: Tensor
) -> Tensor:
    read = {"params": params, "anchors": anchors, "fishers": fishers}
    lists = read | {"grads": grads} if op else read
    dtypes, device = checks.check_lists(lists), params[0].device if params else weight.device
    checks.check_scalar("weight", weight, device)
    checks.check_alike(lists)
    if op == "_":
        layout.check_no_overlap({"grads": grads}, read)
    kernel = _KERNELS[op].choose(device, dtypes)
    if not params:
        return weight.new_zeros((), dtype=torch.float32)
    with torch.no_grad():
        operands = layout.lined_up(params, anchors, fishers, grads)
        value = kernel(operands, weight, op == "_")
    layout.write_back(grads, operands[3])
    return value


def _backward(params: Tensors, anchors: Tensors, fishers: Tensors, weight: Tensor) -> Tensors:
    grads = [torch.empty_like(param) for param in params]
    _penalize("_backward", grads, params, anchors, fishers, weight)
    return grads


def _fake(params: Tensors, anchors: Tensors, fishers: Tensors, weight: Tensor) -> Tensor:
    checks.check_devices({"params": params, "anchors": anchors, "fishers": fishers})
    like = params[0] if params else weight
    return like.new_empty((), dtype=result_dtype(*params, *anchors, *fishers))


def _fake_add(grads: Tensors, params: Tensors, *rest: Any) -> Tensor:
    checks.check_devices({"params": params, "grads": grads})
    return _fake(params, *rest)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    params, anchors, fishers, weight = inputs
    ctx.save_for_backward(*savable(*params, *anchors, *fishers, weight))


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, weight = ctx.saved_tensors
    count = len(tensors) // 3
    params, anchors, fishers = (tensors[part * count : (part + 1) * count] for part in range(3))
    scale, nothing = grad * weight.detach().reshape(()).to(grad.dtype), [None] * count
    if not (torch.is_grad_enabled() or any(map(any, ctx.needs_input_grad[1:3]))):
        return _BACKWARD(params, anchors, fishers, scale), nothing, nothing, None
    moves = [param.to(grad.dtype) - anchor for param, anchor in zip(params, anchors, strict=True)]
    pulls = [2 * scale * fisher * moved for fisher, moved in zip(fishers, moves, strict=True)]
    return pulls, [-pull for pull in pulls], [scale * moved.square() for moved in moves], None


_OPERANDS = "Tensor[] params, Tensor[] anchors, Tensor[] fishers, Tensor weight"
_VALUE = define(
    f"quadratic_penalty({_OPERANDS}) -> Tensor", lambda *rest: _penalize("", [], *rest), _fake
)
_ADD = define(
    f"quadratic_penalty_(Tensor(a!)[] grads, {_OPERANDS}) -> Tensor",
    lambda *arguments: _penalize("_", *arguments),
    _fake_add,
)
_BACKWARD = define(
    f"quadratic_penalty_backward({_OPERANDS}) -> Tensor[]",
    _backward,
    lambda params, *_: [torch.empty_like(param) for param in params],
)
torch.library.register_autograd(_VALUE, _differentiate, setup_context=_save, lib=LIBRARY)
