import math

import pytest
import torch

import clkernels as ck
from bench import timing, workloads

LR, DAMPING = 1e-3, 1.0


def per_tensor(params, grads, fishers, temperature):
    for param, grad, fisher in zip(params, grads, fishers, strict=True):
        curvature = fisher + DAMPING
        param.addcdiv_(grad, curvature, value=LR)
        if temperature:
            scale = math.sqrt(2 * LR * temperature)
            param.addcmul_(torch.randn_like(param), curvature.rsqrt_(), value=scale)


def foreach(params, grads, fishers, scratch, noise, temperature):
    """Allocates nothing, and draws all of its noise in one call."""
    torch._foreach_copy_(scratch, fishers)
    torch._foreach_add_(scratch, DAMPING)
    torch._foreach_addcdiv_(params, grads, scratch, LR)
    if temperature:
        flat, views = noise
        flat.normal_()
        torch._foreach_rsqrt_(scratch)
        torch._foreach_addcmul_(params, views, scratch, math.sqrt(2 * LR * temperature))


def drawn_outside(params, grads, fishers, noise):
    flat, views = noise
    flat.normal_()
    with_given_noise(params, grads, fishers, views)


@torch.compile
def with_given_noise(params, grads, fishers, normals):
    for param, grad, fisher, normal in zip(params, grads, fishers, normals, strict=True):
        curvature = fisher + DAMPING
        param += LR * grad / curvature + math.sqrt(2 * LR) * normal * curvature.rsqrt()


@pytest.mark.parametrize("temperature", [1.0, 0.0], ids=["noise", "no-noise"])
def test_fisher_ascent(compare, device, temperature):
    name, shapes = workloads.parameter_shapes(device)
    operands = workloads.ascent_operands(shapes, device)
    sizes = [math.prod(shape) for shape in shapes]
    scratch = [torch.empty_like(param) for param in operands[0]]
    flat = torch.empty(sum(sizes), device=device)
    noise = flat, [part.view(s) for part, s in zip(flat.split(sizes), shapes, strict=True)]
    a, b, c = torch.randn(3, sum(sizes), device=device)
    rng = torch.tensor([0, 0], device=device)
    compiled = torch.compile(per_tensor)

    def ours():
        ck.fisher_ascent_(*operands, lr=LR, damping=DAMPING, temperature=temperature, rng=rng)

    contenders = {
        timing.OURS: ours,
        "per-tensor eager": lambda: per_tensor(*operands, temperature),
        "`_foreach`": lambda: foreach(*operands, scratch, noise, temperature),
        "`torch.compile`": lambda: compiled(*operands, temperature),
        "floor: one `addcmul_`": lambda: a.addcmul_(b, c, value=LR),
    }
    if temperature:
        contenders["`torch.compile`, noise from `normal_`"] = lambda: drawn_outside(
            *operands, noise
        )
    if device.type == "cuda":
        # Reading and writing twice the parameters moves the same bytes as the ascent does.
        source, target = torch.empty(2, 2 * sum(sizes), device=device)
        contenders["floor: a copy of as many bytes"] = lambda: target.copy_(source)
        contenders["clkernels, graph replay"] = timing.replayed(ours)
    compare(f"`fisher_ascent_` {'with' if temperature else 'without'} noise, {name}", contenders)
