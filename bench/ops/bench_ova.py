import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing

ROWS, WIDTH, CLASSES, TASKS = 4096, 768, 200, 10
SIZES = [CLASSES // TASKS] * TASKS


def problem(device, rows=ROWS):
    return torch.randn(rows, WIDTH, device=device), torch.randn(
        CLASSES, 2, WIDTH, device=device
    ) / 20


def two_logit_scores(features, sides):
    """`sides` is [2·C, d], all "in" rows first, so that the softmax runs over whole vectors."""
    logits = (F.normalize(features) @ sides.T).view(len(features), 2, CLASSES) / 0.05
    return logits.softmax(1)[:, 0].view(len(features), TASKS, -1).amax(2)


def margins(features, weight):
    products = features @ (weight[:, 0] - weight[:, 1]).T
    return products / (0.05 * features.norm(dim=1, keepdim=True).clamp_min(1e-12))


def plain_scores(features, weight):
    return margins(features, weight).view(len(features), TASKS, -1).amax(2).sigmoid()


def test_ova_scores(compare, device):
    features, weight = problem(device)
    sides, half = weight.transpose(0, 1).flatten(0, 1), weight[:, 0].clone()
    compiled = torch.compile(plain_scores)
    contenders = {
        timing.OURS: lambda: ck.ova_scores(features, weight, SIZES),
        "eager, two-logit softmax": lambda: two_logit_scores(features, sides),
        "eager, half the product": lambda: plain_scores(features, weight),
        "`torch.compile`, half the product": lambda: compiled(features, weight),
        "torch's bare product": lambda: features @ half.T,
    }
    title = "`ova_scores`, 4096 × 768, 200 classes"
    compare(title, timing.with_replays(contenders, device), rounds=31)


def plain_predict(features, weight, logits):
    best = F.logsigmoid(margins(features, weight).view(len(features), TASKS, -1).amax(2, True))
    return (logits.view(len(features), TASKS, -1) + best).flatten(1).argmax(1)


def test_ova_predict(compare, device):
    arguments = features, weight, _ = *problem(device), torch.randn(ROWS, CLASSES, device=device)
    compiled, half = torch.compile(plain_predict), weight[:, 0].clone()
    contenders = {
        timing.OURS: lambda: ck.ova_predict(*arguments, SIZES),
        "eager, half the product": lambda: plain_predict(*arguments),
        "`torch.compile`, half the product": lambda: compiled(*arguments),
        "torch's bare product": lambda: features @ half.T,
    }
    compare("`ova_predict`, 4096 × 768, 200 classes", timing.with_replays(contenders, device))


def plain_loss(features, weight, labels):
    z, is_label = (
        margins(features, weight),
        labels[:, None] == torch.arange(CLASSES, device=labels.device),
    )
    return (
        (torch.where(is_label, 0.6, 0.4) * F.softplus(torch.where(is_label, -z, z))).sum(1).mean()
    )


def test_ova_loss(compare, device):
    rows = 128 + 900  # a batch, and nine tasks' prototypes
    (features, weight), labels = (
        problem(device, rows),
        torch.randint(CLASSES, (rows,), device=device),
    )
    half = weight[:, 0].clone()
    weight.requires_grad_()

    def both_ways(loss):
        return lambda: torch.autograd.grad(loss(features, weight, labels), weight)

    contenders = {
        timing.OURS: both_ways(ck.ova_loss),
        "eager, half the product": both_ways(plain_loss),
        "`torch.compile`, half the product": both_ways(torch.compile(plain_loss)),
        "torch's two bare products": lambda: (features @ half.T).T @ features,
    }
    title = "`ova_loss` and its gradient, 1028 × 768, 200 classes"
    compare(title, timing.with_replays(contenders, device))
