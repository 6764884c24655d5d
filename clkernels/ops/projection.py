"""Projecting rows off a subspace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import projection as native
from clkernels.backends.reference import projection as reference
from clkernels.ops import checks
from clkernels.ops.dispatch import family
from clkernels.ops.library import define, define_gradient, plain_gradients, savable

_KERNELS = family(reference, native, ["project_keys"])["project_keys"]


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    """K − (K Qᵀ) Q: what is left of each key outside the span of the basis, in the keys' dtype.

    Args:
        keys: K, [..., d].
        basis: Q, [k, d], taken to have orthonormal rows.
    """
    return _OP(keys, basis)


def _run(keys: Tensor, basis: Tensor) -> Tensor:
    dtypes = checks.check_floats(keys.device, keys=keys, basis=basis)
    if not keys.dim():
        raise ValueError("keys has shape (), but must be [..., width]")
    checks.check_dimensions("basis", basis, rank=None, width=keys.shape[-1])
    kernel = _KERNELS.choose(keys.device, dtypes)
    return (kernel if keys.numel() and basis.numel() else reference.project_keys)(keys, basis)


def _fake(keys: Tensor, basis: Tensor) -> Tensor:
    checks.check_devices({"keys": [keys], "basis": [basis]})
    return keys.new_empty(keys.shape)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], keys: Tensor, basis: Tensor) -> Tensor:
        ctx.save_for_backward(*savable(keys if ctx.needs_input_grad[2] else None, basis))
        return call(keys, basis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        keys, basis = ctx.saved_tensors
        if keys is None:  # the map is symmetric
            return None, _OP(grad, basis), None
        needed = ctx.needs_input_grad[1:]
        return None, *plain_gradients(reference.project_keys, (keys, basis), needed, grad)


_OP = define("project_keys(Tensor keys, Tensor basis) -> Tensor", _run, _fake)
define_gradient(_OP, _run, _Gradient)
