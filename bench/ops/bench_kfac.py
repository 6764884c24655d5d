import pytest
import torch

import clkernels as ck
from bench import timing, workloads


def eager(weights, grads, factors):
    for weight, grad, (a, g, scales) in zip(weights, grads, factors, strict=True):
        damped = scales + 1.0
        step = 1e-3 * (g.T @ grad @ a) / damped + (2e-3 / damped).sqrt() * torch.randn_like(grad)
        weight += g @ step @ a.T


def bare_products(grads, factors):
    for grad, (a, g, _) in zip(grads, factors, strict=True):
        g @ (g.T @ grad @ a) @ a.T


@pytest.mark.parametrize("size", ["large", "mlp"])
def test_kfac_ascent(compare, device, size):
    name, shapes = workloads.parameter_shapes(device)
    shapes = [(s[0], s[1:].numel()) for s in shapes if len(s) in (2, 4)]
    if size == "mlp":
        name, shapes = "the MLP", [(100, 784), (100, 100), (10, 100)]
    weights, grads, scales = workloads.ascent_operands(shapes, device)
    # The time does not depend on the eigenvectors' values.
    factors = [
        (*(torch.randn(n, n, device=device) / n for n in scale.shape[::-1]), scale)
        for scale in scales
    ]
    compiled = torch.compile(eager)
    compare(
        f"`kfac_ascent_` with noise, {name}",
        {
            timing.OURS: lambda: ck.kfac_ascent_(weights, grads, factors, lr=1e-3, damping=1.0),
            "per-layer eager": lambda: eager(weights, grads, factors),
            "`torch.compile`": lambda: compiled(weights, grads, factors),
            "floor: the four bare products": lambda: bare_products(grads, factors),
        },
        rounds=5 if size == "large" else 31,
    )
