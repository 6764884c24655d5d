import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing


def problem(rows, width, classes, device):
    features, teacher = torch.randn(2, rows, width, device=device).clone().unbind()
    vertices = F.normalize(torch.randn(classes, width, device=device))
    labels = torch.randint(classes, (rows,), device=device)
    return features.detach().requires_grad_(), vertices, labels, teacher


def plain_loss(features, vertices, labels, teacher):
    unit = F.normalize(features)
    aligned, kept = (unit * vertices[labels]).sum(1), (unit * F.normalize(teacher)).sum(1)
    return (9 * (aligned - 1).square() + 85 * (kept - 1).square()).mean()


def fused_loss(*arguments):
    return ck.etf_loss(*arguments, align=18.0, distill=170.0)


@pytest.mark.parametrize(("rows", "width"), [(64, 512), (4096, 768)])
def test_etf_loss(compare, device, rows, width):
    arguments = features, _, _, teacher = problem(rows, width, 100, device)
    plain, out = features.detach(), torch.empty_like(teacher)
    leaf, one = torch.ones((), device=device, requires_grad=True), torch.ones((), device=device)

    def both_ways(loss, upstream=None):
        return lambda: torch.autograd.grad(loss(*arguments), features, upstream)

    def floor():
        torch.add(plain, teacher, out=out)
        torch.autograd.grad(-leaf, leaf)

    contenders = {
        timing.OURS: both_ways(fused_loss),
        "clkernels, loss scaled by 2": both_ways(fused_loss, 2 * one),
        "eager": both_ways(plain_loss),
        "`torch.compile`": both_ways(torch.compile(plain_loss)),
        "floor: one `add` and an empty backward": floor,
    }
    compare(
        f"`etf_loss` and its gradient, {rows} × {width}",
        timing.with_replays(contenders, device),
        rounds=31,
    )


def plain_classify(features, vertices):
    return (features @ vertices.T).argmax(1)


def test_etf_classify(compare, device):
    features, vertices = (tensor.detach() for tensor in problem(4096, 768, 1000, device)[:2])
    compiled = torch.compile(plain_classify)
    contenders = {
        timing.OURS: lambda: ck.etf_classify(features, vertices),
        "eager": lambda: plain_classify(features, vertices),
        "`torch.compile`": lambda: compiled(features, vertices),
        "torch's bare product": lambda: features @ vertices.T,
    }
    compare("`etf_classify`, 4096 × 768, 1,000 classes", timing.with_replays(contenders, device))


def plain_logits(features, vertices):
    return F.normalize(features) @ vertices.T


def test_etf_logits(compare, device):
    features, vertices, *_ = problem(4096, 768, 100, device)
    upstream = torch.randn(4096, 100, device=device)

    def both_ways(logits):
        return lambda: torch.autograd.grad(logits(features, vertices), features, upstream)

    contenders = {
        timing.OURS: both_ways(ck.etf_logits),
        "eager": both_ways(plain_logits),
        "`torch.compile`": both_ways(torch.compile(plain_logits)),
        "torch's two bare products": both_ways(F.linear),
    }
    compare(
        "`etf_logits` and its gradient, 4096 × 768, 100 classes",
        timing.with_replays(contenders, device),
    )
