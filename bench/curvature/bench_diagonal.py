import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing
from cltrain import models


def per_sample_loop(model, batches):
    params = list(model.parameters())
    totals = [torch.zeros_like(param) for param in params]
    for inputs, labels in batches:
        for sample, label in zip(inputs.split(1), labels.split(1), strict=True):
            grads = torch.autograd.grad(F.cross_entropy(model(sample), label), params)
            torch._foreach_addcmul_(totals, grads, grads)
    return totals


def vmapped(model, batches, chunk):
    params = {name: param.detach() for name, param in model.named_parameters()}

    def loss(params, sample, label):
        return F.cross_entropy(torch.func.functional_call(model, params, sample[None]), label[None])

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    totals = [torch.zeros_like(param) for param in params.values()]
    for inputs, labels in batches:
        for part in zip(inputs.split(chunk), labels.split(chunk), strict=True):
            for total, grads in zip(totals, per_sample(params, *part).values(), strict=True):
                total += grads.square_().sum(0)
    return totals


def batch_gradients(model, batches):
    for inputs, labels in batches:
        torch.autograd.grad(F.cross_entropy(model(inputs), labels), list(model.parameters()))


@pytest.mark.parametrize(
    ("name", "shape", "samples", "batch_size"),
    [("mlp", (1, 28, 28), 1024, 128), ("resnet18", (3, 32, 32), 32, 32)],
    ids=["mlp", "resnet18"],
)
def test_diagonal_fisher(compare, device, name, shape, samples, batch_size):
    # The default memory format is the one in which the loop and vmap are quickest.
    model = models.build(name, shape, 10).to(device, memory_format=torch.contiguous_format).eval()
    inputs = torch.randn(samples, *shape, device=device)
    labels = torch.randint(10, (samples,), device=device)
    batches = list(zip(inputs.split(batch_size), labels.split(batch_size), strict=True))
    compare(
        f"`diagonal_fisher`, {name}, {samples} samples in batches of {batch_size}",
        {
            timing.OURS: lambda: ck.curvature.diagonal_fisher(model, batches, kind="empirical"),
            "per-sample loop": lambda: per_sample_loop(model, batches),
            "`torch.func.vmap`, whole batches": lambda: vmapped(model, batches, batch_size),
            "`torch.func.vmap`, quarter batches": lambda: vmapped(model, batches, batch_size // 4),
            "floor: the batches' plain gradients": lambda: batch_gradients(model, batches),
        },
        rounds=9 if name == "mlp" else 3,
    )
