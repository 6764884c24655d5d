import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing

BATCH, LAYERS, COMPONENTS, FROZEN, LENGTH, WIDTH, RANK = 128, 5, 100, 90, 8, 768, 200


def orthonormal(device):
    return torch.linalg.qr(torch.randn(WIDTH, RANK)).Q.T.contiguous().to(device)


def per_layer(queries, basis, layers):
    """Each layer has parameters of its own, as in the papers' code. It never builds [B, M, d]."""
    mixed = []
    for keys, prompts, *attention in layers:
        fresh = keys[FROZEN:] - keys[FROZEN:] @ basis.T @ basis
        units = F.normalize(torch.cat([keys[:FROZEN].detach(), fresh]))
        if attention:
            weights = torch.cat([attention[0][:FROZEN].detach(), attention[0][FROZEN:]])
            norms = (queries.square() @ weights.square().T).clamp_min(1e-24).sqrt()
            cosines = queries @ (weights * units).T / norms
        else:
            cosines = F.normalize(queries) @ units.T
        prompts = torch.cat([prompts[:FROZEN].detach(), prompts[FROZEN:]])
        mixed.append((cosines @ prompts.flatten(1)).view(BATCH, LENGTH, WIDTH))
    return mixed


def bare_products(queries, basis, keys, prompts, upstream, attends):
    fresh = keys[:, FROZEN:].reshape(-1, WIDTH)
    cosines = keys.new_ones(LAYERS, BATCH, COMPONENTS)
    by_dots, prompts, upstream = (
        fresh.new_ones(len(fresh), BATCH),
        prompts.flatten(2),
        upstream.flatten(2),
    )

    def run():
        for _ in range(2):
            fresh @ basis.T @ basis
        for _ in range(1 + attends):
            queries @ keys.flatten(0, 1).T, by_dots @ queries
        cosines @ prompts, cosines[..., FROZEN:].mT @ upstream, upstream @ prompts[:, FROZEN:].mT

    return run


@pytest.mark.parametrize("attends", [False, True], ids=["plain", "attention"])
def test_prompt_mix(compare, device, attends):
    queries, basis = torch.randn(BATCH, WIDTH, device=device), orthonormal(device)
    shapes = [(WIDTH,), (LENGTH, WIDTH), (WIDTH,)][: 2 + attends]
    pool = [torch.randn(LAYERS, COMPONENTS, *s, device=device, requires_grad=True) for s in shapes]
    layers = [[t[n].detach().clone().requires_grad_() for t in pool] for n in range(LAYERS)]
    upstream = torch.randn(LAYERS, BATCH, LENGTH, WIDTH, device=device)

    def fused():
        attention = pool[2] if attends else None
        mixed = ck.prompt_mix(queries, *pool[:2], basis=basis, attention=attention, frozen=FROZEN)
        torch.autograd.grad(mixed, pool, upstream)

    def both_ways(mix):
        leaves = [tensor for layer in layers for tensor in layer]
        return lambda: torch.autograd.grad(mix(queries, basis, layers), leaves, upstream.unbind())

    plain = (tensor.detach() for tensor in pool[:2])
    contenders = {
        timing.OURS: fused,
        "per-layer eager": both_ways(per_layer),
        "`torch.compile`": both_ways(torch.compile(per_layer)),
        "torch's bare products": bare_products(queries, basis, *plain, upstream, attends),
    }
    title = f"`prompt_mix` and its gradient{', with attention' if attends else ''}"
    compare(title, timing.with_replays(contenders, device), rounds=31)


def plain_projection(keys, basis):
    return keys - keys @ basis.T @ basis


def test_project_keys(compare, device):
    keys, basis = torch.randn(LAYERS, COMPONENTS, WIDTH, device=device), orthonormal(device)
    compiled = torch.compile(plain_projection)
    contenders = {
        timing.OURS: lambda: ck.project_keys(keys, basis),
        "eager": lambda: plain_projection(keys, basis),
        "`torch.compile`": lambda: compiled(keys, basis),
        "torch's two bare products": lambda: keys @ basis.T @ basis,
    }
    compare("`project_keys`, 500 × 768, rank 200", timing.with_replays(contenders, device))
