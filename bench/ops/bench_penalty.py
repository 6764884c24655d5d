import torch

import clkernels as ck
from bench import timing, workloads


def plain(params, anchors, fishers):
    parts = zip(params, anchors, fishers, strict=True)
    return 0.5 * sum((fisher * (param - anchor) ** 2).sum() for param, anchor, fisher in parts)


def by_hand(grads, params, anchors, fishers):
    moves = torch._foreach_sub(params, anchors)
    pulls = torch._foreach_mul(fishers, moves)
    torch._foreach_add_(grads, pulls)
    return 0.5 * sum(p.flatten() @ m.flatten() for p, m in zip(pulls, moves, strict=True))


def fusable(grads, params, anchors, fishers):
    for grad, param, anchor, fisher in zip(grads, params, anchors, fishers, strict=True):
        grad += fisher * (param - anchor)
    return plain(params, anchors, fishers)


def test_quadratic_penalty(compare, device):
    name, shapes = workloads.parameter_shapes(device)
    operands = params, _, _ = workloads.ascent_operands(shapes, device)
    for param in params:
        param.requires_grad_().grad = torch.zeros_like(param)
    grads, compiled = [param.grad for param in params], torch.compile(fusable)
    # Four lists are read, and one is written.
    same_bytes = torch.randn(5 * sum(map(torch.numel, params)), device=device)
    compare(
        f"`quadratic_penalty_`, value and gradient, {name}",
        {
            timing.OURS: lambda: ck.quadratic_penalty_(grads, *operands, weight=0.5),
            "clkernels, as a term of the loss": lambda: ck.quadratic_penalty(
                *operands, weight=0.5
            ).backward(),
            "eager autograd": lambda: plain(*operands).backward(),
            "`_foreach`, by hand": torch.no_grad()(lambda: by_hand(grads, *operands)),
            "`torch.compile`, by hand": torch.no_grad()(lambda: compiled(grads, *operands)),
            "floor: one `sum` of as many bytes": same_bytes.sum,
        },
    )
