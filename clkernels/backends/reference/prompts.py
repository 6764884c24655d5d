from typing import NamedTuple

import torch
from torch import Tensor

from clkernels.backends.reference.projection import project_keys
from clkernels.backends.reference.rows import directions, inverse_root, product, result_dtype


class Pool(NamedTuple):
    queries: Tensor
    keys: Tensor
    prompts: Tensor
    basis: Tensor | None
    attention: Tensor | None
    frozen: int


class Saved(NamedTuple):
    """What the forward pass leaves for the backward."""

    cosines: Tensor
    """[B, L, M]."""
    inverse: Tensor
    """1/‖q ⊙ A‖, [B, L, M]; without attention, [B, 1, 1]."""
    fresh: Tensor
    """The trained keys after the projection, [L, M − frozen, d]."""


def prompt_mix(pool: Pool) -> tuple[Tensor, Saved]:
    dtype, frozen = result_dtype(*pool[:-1]), pool.frozen

    def held(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[:, :frozen].detach().to(dtype), tensor[:, frozen:].to(dtype)], 1)

    def against_queries(queries: Tensor, keys: Tensor) -> Tensor:
        return product(queries, keys.flatten(0, 1).T).view(queries.shape[0], *keys.shape[:2])

    queries, keys = pool.queries.to(dtype), held(pool.keys)
    fresh = keys[:, frozen:].contiguous()
    if pool.basis is not None:
        fresh = project_keys(fresh, pool.basis)
    units = directions(torch.cat([keys[:, :frozen], fresh], 1))[0]
    if pool.attention is None:
        inverse = directions(queries)[1][..., None]
    else:
        attention = held(pool.attention)
        inverse = inverse_root(against_queries(queries.square(), attention.square()))
        units = attention * units
    cosines = against_queries(queries, units) * inverse
    mixed = product(cosines.transpose(0, 1), held(pool.prompts).flatten(2))
    mixed = mixed.reshape(len(keys), queries.shape[0], *pool.prompts.shape[2:])
    return mixed.to(pool.prompts.dtype).contiguous(), Saved(cosines, inverse, fresh.clone())


def prompt_mix_backward(by_cosines: Tensor, pool: Pool, saved: Saved) -> tuple[Tensor, Tensor]:
    """From the trained components' cosines [L, B, M − frozen] to their keys and attention."""
    queries, (units, key_inverse) = pool.queries.to(by_cosines.dtype), directions(saved.fresh)
    by_attention = queries.new_empty(0)
    if pool.attention is None:
        by_units = product(by_cosines.mT, directions(queries)[0])
    else:
        attention = pool.attention[:, pool.frozen :].to(queries.dtype)
        cosines, inverse = (tensor[..., pool.frozen :].permute(1, 2, 0) for tensor in saved[:2])
        by_dots = by_cosines.mT * inverse
        by_weighted = product(by_dots, queries)
        shrinking = product(by_dots * cosines * inverse, queries.square())
        by_units, by_attention = (
            by_weighted * attention,
            by_weighted * units - shrinking * attention,
        )
    by_keys = key_inverse * (by_units - (by_units * units).sum(2, keepdim=True) * units)
    if pool.basis is not None:
        by_keys = project_keys(by_keys, pool.basis)
    return by_keys.contiguous(), by_attention.contiguous()
