"""Mixing a pool of prompts by the cosine of each query with their keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clkernels.backends import mixing, triton
from clkernels.backends.native import prompts as native
from clkernels.backends.reference import prompts as reference
from clkernels.backends.reference.prompts import Pool, Saved
from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import checks
from clkernels.ops.dispatch import Kernels, family
from clkernels.ops.library import define, define_gradient, plain_gradients, savable

_KERNELS = family(reference, native, ["prompt_mix"])
_KERNELS["prompt_mix_backward"] = Kernels(
    "prompt_mix_backward",
    {
        "reference": mixing.backward(reference.prompt_mix_backward),
        "cpu": mixing.backward(native.prompt_mix_backward, native.mixing_gradients),
        "triton": mixing.backward(triton.on_demand("prompts", "prompt_mix_backward")),
    },
)


def prompt_mix(
    queries: Tensor,
    keys: Tensor,
    prompts: Tensor,
    *,
    basis: Tensor | None = None,
    attention: Tensor | None = None,
    frozen: int = 0,
) -> Tensor:
    """Σ_m cos(q ⊙ A_m, K_m)·P_m for each layer: [L, B, P, d], in the prompts' dtype.

    A key inside the span of the basis leaves only rounding errors, whose cosines are arbitrary.

    Args:
        queries: q, [B, d]. A row of zeros has cosine 0 and gradient 0, and so has a key.
        keys: K, [L, M, d].
        prompts: P, [L, M, P, d].
        basis: Q, [k, d]. Keys that are not frozen are first replaced by K − (K Qᵀ) Q.
        attention: A, [L, M, d]; all ones if not given.
        frozen: the first so many components get no gradient, and cost the backward no product.
    """
    return _MIX(queries, keys, prompts, basis, attention, frozen)[0]


def _choose(name: str, pool: Pool) -> Callable[..., Any]:
    queries, keys, prompts, basis, attention, frozen = pool
    dtypes = checks.check_floats(
        queries.device,
        queries=queries,
        keys=keys,
        prompts=prompts,
        basis=basis,
        attention=attention,
    )
    checks.check_dimensions("queries", queries, batch=None, width=None)
    checks.check_dimensions("keys", keys, layers=None, components=None, width=queries.shape[1])
    layers, components, width = keys.shape
    checks.check_dimensions(
        "prompts", prompts, layers=layers, components=components, length=None, width=None
    )
    if basis is not None:
        checks.check_dimensions("basis", basis, rank=None, width=width)
    if attention is not None:
        checks.check_shape("attention", attention, keys.shape)
    if not 0 <= frozen <= components:
        raise ValueError(f"frozen is {frozen}, but there are {components} components")
    kernel = _KERNELS[name].choose(queries.device, dtypes)
    return kernel if queries.numel() and keys.numel() else _KERNELS[name].by_backend["reference"]


def _mix(*arguments: Any) -> tuple[Tensor, ...]:
    pool = Pool(*arguments)
    mixed, saved = _choose("prompt_mix", pool)(pool)
    return mixed, *saved


def _saved_shapes(pool: Pool) -> list[tuple[int, ...]]:
    layers, components, width = pool.keys.shape
    cosines = pool.queries.shape[0], layers, components
    inverse = (cosines[0], 1, 1) if pool.attention is None else cosines
    return [cosines, inverse, (layers, components - pool.frozen, width)]


def _fake_mix(*arguments: Any) -> tuple[Tensor, ...]:
    queries, keys, prompts, *_ = pool = Pool(*arguments)
    checks.check_fake_arguments(" ".join(Pool._fields), pool)
    dtype = result_dtype(*pool[:-1])
    mixed = prompts.new_empty((keys.shape[0], queries.shape[0], *prompts.shape[2:]))
    return mixed, *(queries.new_empty(shape, dtype=dtype) for shape in _saved_shapes(pool))


@torch.no_grad()
def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of the keys, the prompts and the attention; empty where they are not wanted."""
    saved, pool = Saved(*arguments[:3]), Pool(*arguments[3:9])
    of_keys, of_prompts = arguments[9:]
    kernel, device = _choose("prompt_mix_backward", pool), pool.queries.device
    dtype, frozen = result_dtype(*pool[:-1]), pool.frozen
    checks.check_tensor("grad", grad, device)
    checks.check_shape("grad", grad, (len(pool.keys), len(pool.queries), *pool.prompts.shape[2:]))
    for name, tensor, shape in zip(Saved._fields, saved, _saved_shapes(pool), strict=True):
        checks.check_tensor(name, tensor, device, frozenset({dtype}))
        checks.check_shape(name, tensor, shape)

    def whole(like: Tensor | None, wanted: bool) -> Tensor:
        """With zeros for the frozen components."""
        if like is None or not wanted:
            return grad.new_empty(0)
        gradient = like.new_empty(like.shape)
        gradient[:, :frozen].zero_()
        return gradient

    by_keys, by_attention = whole(pool.keys, of_keys), whole(pool.attention, of_keys)
    by_prompts, flat = whole(pool.prompts, of_prompts), grad.flatten(2).to(dtype)
    if trained := kernel(flat, pool, saved, of_keys, by_prompts if of_prompts else None):
        by_keys[:, frozen:], trained_attention = trained
        if pool.attention is not None:
            by_attention[:, frozen:] = trained_attention
    return by_keys, by_prompts, by_attention


def _fake_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    pool, (of_keys, of_prompts) = Pool(*arguments[3:9]), arguments[9:]
    checks.check_fake_arguments(
        " ".join(["grad", *Saved._fields, *Pool._fields]), (grad, *arguments)
    )
    wanted = [(pool.keys, of_keys), (pool.prompts, of_prompts), (pool.attention, of_keys)]
    return tuple(
        like.new_empty(like.shape) if needed and like is not None else grad.new_empty(0)
        for like, needed in wanted
    )


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
        mixed, *saved = call(*arguments)
        *tensors, ctx.frozen = arguments
        ctx.save_for_backward(*saved, *savable(*tensors))
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return mixed, *saved

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        queries, keys, prompts, basis, attention = needed = ctx.needs_input_grad[1:6]
        tensors = ctx.saved_tensors
        if queries or basis or torch.is_grad_enabled():

            def mix(*inputs: Any) -> Tensor:
                return reference.prompt_mix(Pool._make((*inputs, ctx.frozen)))[0]

            return None, *plain_gradients(mix, tensors[3:], needed, grad), None
        grads = _BACKWARD(grad, *tensors, ctx.frozen, keys or attention, prompts)
        by_keys, by_prompts, by_attention = (
            gradient if wanted else None
            for gradient, wanted in zip(grads, (keys, prompts, attention), strict=True)
        )
        return None, None, by_keys, by_prompts, None, by_attention, None


_POOL = (
    "Tensor queries, Tensor keys, Tensor prompts, Tensor? basis, Tensor? attention, SymInt frozen"
)
_MIX = define(f"prompt_mix({_POOL}) -> (Tensor, Tensor, Tensor, Tensor)", _mix, _fake_mix)
_BACKWARD = define(
    f"prompt_mix_backward(Tensor grad, Tensor cosines, Tensor inverse, Tensor fresh, {_POOL}, "
    "bool of_keys, bool of_prompts) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
define_gradient(_MIX, _mix, _Gradient)
