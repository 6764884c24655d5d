"""A network small enough for its Fisher to be one dense matrix."""

import torch
from torch import nn

import clkernels as ck
from tests.helpers import flat

INPUTS = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
BATCH = INPUTS, torch.arange(16) % 3


def small_network():
    return nn.Sequential(nn.Linear(6, 4, bias=False), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3))


def as_vector(model, part=lambda param: param):
    """In the order of `dense_fisher`."""
    first, scale, shift, weight, bias = map(part, model.parameters())
    return flat([first, scale, shift, torch.cat([weight, bias[:, None]], 1)])


def truncated(matrix, rank):
    """The matrix in float64, with all but its top eigenvalues replaced by their mean."""
    if rank is None or rank >= len(matrix):
        return matrix.double()
    values, vectors = torch.linalg.eigh(matrix.double())
    values[:-rank] = values[:-rank].mean()
    return (vectors * values @ vectors.T).contiguous()


def dense_fisher(model, curvature, rank=None):
    if curvature == "diagonal":
        fisher = ck.curvature.diagonal_fisher(model, [BATCH], kind="exact")
        by_param = dict(zip(model.parameters(), fisher.values(), strict=True))
        return as_vector(model, by_param.get).diag()
    factors = ck.curvature.kfac_factors(model, [BATCH], kind="exact")
    first, last = (torch.kron(truncated(g, rank), truncated(a, rank)) for a, g in factors.values())
    return torch.block_diag(first, flat(factors.diagonal.values()).diag(), last)
