"""Matrix products between fused row kernels."""

import torch
from torch import Tensor

from clkernels.backends import mixing
from clkernels.backends.native import modules
from clkernels.backends.native.product import product
from clkernels.backends.native.projection import project_keys
from clkernels.backends.native.table import address, matrix
from clkernels.backends.reference.prompts import Pool, Saved

# Two of the kernel's tiles: a task's usual share. More make products that are wide enough for BLAS.
_MOST_FUSED_COMPONENTS = 10


def prompt_mix(pool: Pool) -> tuple[Tensor, Saved]:
    module, threads = modules.load("cpu"), torch.get_num_threads()
    queries, keys = pool.queries.float().contiguous(), pool.keys.float().contiguous()
    attention = None if pool.attention is None else pool.attention.float().contiguous()
    fresh = keys[:, pool.frozen :].clone(memory_format=torch.contiguous_format)
    if pool.basis is not None:
        fresh = project_keys(fresh, pool.basis)
    weighted = torch.empty_like(keys)
    squared = None if attention is None else torch.empty_like(keys)
    module.prompt_keys(
        *map(address, (keys, fresh, attention)),
        *keys.shape,
        pool.frozen,
        *map(address, (weighted, squared)),
        threads,
    )
    cosines, columns = _against(queries, weighted), keys.shape[0] * keys.shape[1]
    if squared is None:
        inverse = queries.new_ones(len(queries), 1, 1)
        module.divide_by_norm(matrix(queries), *queries.shape, address(inverse), 1, threads)
        cosines *= inverse
    else:
        inverse = _against(queries.square(), squared)
        module.prompt_cosines(address(cosines), address(inverse), len(queries), columns, threads)
    return mixing.mix(cosines, pool.prompts), Saved(cosines, inverse, fresh)


def _against(queries: Tensor, keys: Tensor) -> Tensor:
    dots = queries.new_empty(len(queries), *keys.shape[:2])
    product(queries, keys.flatten(0, 1).T, dots.flatten(1))
    return dots


def mixing_gradients(
    grad: Tensor, pool: Pool, cosines: Tensor, of_keys: bool, out: Tensor | None
) -> Tensor:
    """`mixing.gradients`, in one pass where that is quicker than two products."""
    trained = pool.prompts.shape[1] - pool.frozen
    plain = pool.prompts.dtype == torch.float32 and pool.prompts.numel() > 0
    if out is None or not (of_keys and plain and 0 < trained <= _MOST_FUSED_COMPONENTS):
        return mixing.gradients(grad, pool, cosines, of_keys, out)
    module, (layers, batch, length) = modules.load("cpu"), grad.shape
    operands = [tensor.contiguous() for tensor in (grad, pool.prompts, cosines)]
    pieces = -(-length // module.mixing_piece)
    parts = grad.new_empty(layers, pieces, batch, trained)
    module.mixing_gradients(
        *map(address, operands),
        *cosines.shape,
        pool.frozen,
        length,
        address(out),
        address(parts),
        torch.get_num_threads(),
    )
    return parts.sum(1)


def prompt_mix_backward(by_cosines: Tensor, pool: Pool, saved: Saved) -> tuple[Tensor, Tensor]:
    module, threads = modules.load("cpu"), torch.get_num_threads()
    queries, fresh = pool.queries.float().contiguous(), saved.fresh.contiguous()
    by_dots = by_cosines.transpose(0, 1).clone(memory_format=torch.contiguous_format)

    def over_batch(weights: Tensor, values: Tensor) -> Tensor:
        sums = fresh.new_empty(fresh.shape)
        product(weights.flatten(1).T, values, sums.flatten(0, 1))
        return sums

    if pool.attention is None:
        attention, by_attention = None, queries.new_empty(0)
        by_dots *= saved.inverse
    else:
        attention = pool.attention[:, pool.frozen :].float().contiguous()
        cosines, inverse = (tensor[..., pool.frozen :] for tensor in saved[:2])
        by_dots *= inverse
        by_attention = over_batch((by_dots * cosines).mul_(inverse), queries.square())
    by_keys = over_batch(by_dots, queries)
    module.key_gradients(
        *map(address, (fresh, attention)),
        fresh.shape[0] * fresh.shape[1],
        fresh.shape[2],
        *map(address, (by_keys, by_attention)),
        threads,
    )
    return by_keys if pool.basis is None else project_keys(by_keys, pool.basis), by_attention
