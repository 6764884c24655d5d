import pytest
import torch
from torch import nn

import clkernels as ck
from bench import timing

SIZES = [32, 32, 32]


def separately(norm, inputs, residuals):
    return [(norm(x) + residual).relu_() for x, residual in zip(inputs, residuals, strict=True)]


@pytest.mark.parametrize(("channels", "side"), [(20, 32), (160, 4)])
def test_batch_norm(compare, device, channels, side):
    """The first and the last stage of `slim-resnet18`. Plain torch gets its batches ready-made."""
    shape, last = (sum(SIZES), channels, side, side), torch.channels_last
    whole = [torch.randn(shape, device=device).contiguous(memory_format=last) for _ in range(3)]
    inputs, residuals, upstream = ([part.clone() for part in t.split(SIZES)] for t in whole)
    norm, relu, out = nn.BatchNorm2d(channels).to(device), nn.ReLU(), torch.empty_like(whole[0])
    plain = [tensor.detach() for tensor in whole]
    for tensor in (*whole[:2], *inputs, *residuals):
        tensor.requires_grad_()

    def ours():
        with ck.nn.batch_segments(norm, SIZES):
            output = ck.nn.batch_norm_act(norm, whole[0], relu, whole[1])
        torch.autograd.grad(output, [*whole[:2], *norm.parameters()], whole[2])

    def both_ways(function):
        leaves = [*inputs, *residuals, *norm.parameters()]
        return lambda: torch.autograd.grad(function(norm, inputs, residuals), leaves, upstream)

    def floor():
        torch.add(*plain[:2], out=out)
        torch.addcmul(*plain, out=out)

    contenders = {
        timing.OURS: ours,
        "eager, a batch at a time": both_ways(separately),
        "`torch.compile`": both_ways(torch.compile(separately)),
        "floor: one `add` and one `addcmul`": floor,
    }
    compare(
        f"`batch_norm_act` and its gradient, 3 × 32 × {channels} × {side} × {side}",
        timing.with_replays(contenders, device),
    )
