"""Launching the kernels of `prompt_mix`."""

import torch
import triton
from torch import Tensor

from clkernels.backends import mixing
from clkernels.backends.reference.prompts import Pool, Saved
from clkernels.backends.triton import prompt_kernels as kernels
from clkernels.backends.triton.launching import TILES, launch, precision, strided
from clkernels.backends.triton.projection import project_keys

# 32 samples × 128 dimensions at a time: a ViT-B pool's ten new components make 300 programs.
_SAMPLES, _BLOCK = 32, 128


def prompt_mix(pool: Pool) -> tuple[Tensor, Saved]:
    queries, keys, frozen = pool.queries, pool.keys.contiguous(), pool.frozen
    fresh = keys[:, frozen:].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if pool.basis is not None and pool.basis.numel() and fresh.numel():
        fresh = project_keys(fresh, pool.basis)
    attends, tile = pool.attention is not None, TILES["small"]
    batch, (layers, components, width) = len(queries), keys.shape
    cosines = fresh.new_empty(batch, layers, components)
    inverse = fresh.new_empty(cosines.shape if attends else (batch, 1, 1))
    launch(
        kernels.cosines_kernel,
        triton.cdiv(batch, tile.rows) * triton.cdiv(layers * components, tile.columns),
        *strided(queries),
        keys,
        fresh if fresh.numel() else cosines,
        keys if pool.attention is None else pool.attention.contiguous(),
        cosines,
        inverse,
        batch,
        layers,
        components,
        frozen,
        WIDTH=width,
        ROWS=tile.rows,
        KEYS=tile.columns,
        DEPTH=tile.depth,
        PRECISION=precision(),
        ATTENDS=attends,
        num_warps=tile.warps,
        maxnreg=168,  # left to itself, ptxas stops at 96 on sm_90 and spills
        num_stages=tile.stages,
    )
    return mixing.mix(cosines, pool.prompts), Saved(cosines, inverse, fresh)


def prompt_mix_backward(by_cosines: Tensor, pool: Pool, saved: Saved) -> tuple[Tensor, Tensor]:
    fresh, attends = saved.fresh.contiguous(), pool.attention is not None
    layers, trained, width = fresh.shape
    by_keys = torch.empty_like(fresh)
    by_attention = fresh.new_empty(fresh.shape if attends else 0)
    by_sample = (
        by_cosines.transpose(0, 1),
        saved.cosines[..., pool.frozen :],
        saved.inverse.expand_as(saved.cosines)[..., pool.frozen :],
    )
    launch(
        kernels.key_gradients_kernel,
        layers * trained * triton.cdiv(width, _BLOCK),
        *strided(pool.queries, *by_sample),
        *strided(fresh if pool.attention is None else pool.attention[:, pool.frozen :]),
        fresh,
        by_keys,
        by_attention if attends else by_keys,
        len(pool.queries),
        trained,
        WIDTH=width,
        SAMPLES=_SAMPLES,
        BLOCK=_BLOCK,
        ATTENDS=attends,
    )
    if pool.basis is not None and pool.basis.numel():
        by_keys = project_keys(by_keys, pool.basis)
    return by_keys, by_attention
