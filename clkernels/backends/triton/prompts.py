"""Launching the kernels of `prompt_mix`."""

import torch
import triton
from torch import Tensor

from clkernels.backends import mixing
from clkernels.backends.reference.prompts import Pool, Saved
from clkernels.backends.triton import prompts_kernels as kernels
from clkernels.backends.triton.launching import launch, row_constants, strided
from clkernels.backends.triton.projection import project_keys

# 32 samples × 128 dimensions at a time: a ViT-B pool's ten new components make 300 programs.
_SAMPLES, _BLOCK = 32, 128
_COSINES = 256


def prompt_mix(pool: Pool) -> tuple[Tensor, Saved]:
    queries, keys, frozen = pool.queries, pool.keys.contiguous(), pool.frozen
    fresh = keys[:, frozen:].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if pool.basis is not None and pool.basis.numel() and fresh.numel():
        fresh = project_keys(fresh, pool.basis)
    attends, batch, (layers, components, width) = (
        pool.attention is not None,
        len(queries),
        keys.shape,
    )
    cosines = fresh.new_empty(batch, layers, components)
    inverse = fresh.new_empty(cosines.shape if attends else (batch, 1, 1))
    operands = fresh.new_empty(2 if attends else 1, batch + layers * components, width)
    launch(
        kernels.operands_kernel,
        operands.shape[1],
        *strided(queries),
        keys,
        fresh if fresh.numel() else cosines,
        keys if pool.attention is None else pool.attention.contiguous(),
        operands,
        inverse,
        batch,
        components,
        frozen,
        ATTENDS=attends,
        **row_constants(width),
    )
    products = fresh.new_empty(2, *cosines.shape) if attends else cosines[None]
    torch.bmm(operands[:, :batch], operands[:, batch:].mT, out=products.flatten(2))
    if attends:
        programs, count = triton.cdiv(cosines.numel(), _COSINES), cosines.numel()
        launch(kernels.cosines_kernel, programs, products, cosines, inverse, count, BLOCK=_COSINES)
    return mixing.mix(cosines, pool.prompts), Saved(cosines, inverse, fresh)


def prompt_mix_backward(by_cosines: Tensor, pool: Pool, saved: Saved) -> tuple[Tensor, Tensor]:
    fresh, attends = saved.fresh.contiguous(), pool.attention is not None
    layers, trained, width = fresh.shape
    by_keys = torch.empty_like(fresh)
    by_attention = fresh.new_empty(fresh.shape if attends else 0)
    launch(
        kernels.key_gradients_kernel,
        layers * trained * triton.cdiv(width, _BLOCK),
        *strided(pool.queries),
        *(tensor.contiguous() for tensor in (by_cosines, saved.cosines, saved.inverse)),
        fresh if pool.attention is None else pool.attention.contiguous(),
        fresh,
        by_keys,
        by_attention if attends else by_keys,
        len(pool.queries),
        layers,
        pool.keys.shape[1],
        pool.frozen,
        WIDTH=width,
        SAMPLES=_SAMPLES,
        BLOCK=_BLOCK,
        ATTENDS=attends,
    )
    if pool.basis is not None and pool.basis.numel():
        by_keys = project_keys(by_keys, pool.basis)
    return by_keys, by_attention
