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


def thin_products(grads, factors):
    for grad, (a, g, _) in zip(grads, factors, strict=True):
        grad @ a @ a.T
        g @ (g.T @ grad)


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
            "torch's four bare products": lambda: bare_products(grads, factors),
        },
        rounds=5 if size == "large" else 31,
    )


def test_low_rank_kfac_ascent(compare, device):
    name, shapes = workloads.parameter_shapes(device)
    shapes = [(s[0], s[1:].numel()) for s in shapes if len(s) in (2, 4)]
    weights, grads, scales = workloads.ascent_operands(shapes, device)

    def factor(scales, rank, dtype):
        """The time does not depend on the values, but the last scales must be the least."""
        vectors = (torch.randn(n, min(n, rank), device=device) / n for n in scales.shape[::-1])
        kept = scales[: rank + 1, : rank + 1].sort(0, True).values.sort(1, True).values
        return *(side.to(dtype) for side in vectors), kept

    def step(rank, dtype):
        factors = [factor(layer, rank, dtype) for layer in scales]
        options = {"lr": 1e-3, "damping": 1.0, "bf16_products": dtype is torch.bfloat16}
        return factors, lambda: ck.kfac_ascent_(weights, grads, factors, **options)

    (low, ours), (full, _) = step(256, torch.float32), step(1 << 20, torch.float32)
    sizes = [round(sum(part.nbytes for f in each for part in f) / 1e6) for each in (low, full)]
    contenders = {
        timing.OURS: ours,
        f"full, per-layer eager ({sizes[1]} MB)": lambda: eager(weights, grads, full),
        "torch's thin products alone": lambda: thin_products(grads, low),
    }
    # Emulated bf16 products would take minutes.
    if device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16"):
        contenders["rank 256, bf16 products"] = step(256, torch.bfloat16)[1]
        contenders["full, bf16 products"] = step(1 << 20, torch.bfloat16)[1]
    title = f"`kfac_ascent_` with noise at rank 256 ({sizes[0]} MB of factors), {name}"
    compare(title, contenders, rounds=3)
