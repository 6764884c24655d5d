import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing


def stored_gradients(total, left, right, samples):
    """Plain torch: the gradients of a few samples at a time, from [B, out, P] and [B, P, in]."""
    for grads, inputs in zip(left.split(samples), right.split(samples), strict=True):
        products = (grads @ inputs).view(-1, *total.shape)
        if samples == 1:
            total.addcmul_(products[0], products[0])
        else:
            total += products.square_().sum(0)


def convolution(total, images, grads, samples):
    for some, their_grads in zip(images.split(samples), grads.split(samples), strict=True):
        stored_gradients(total, their_grads.flatten(2), F.unfold(some, 3, padding=1).mT, samples)


@pytest.mark.parametrize(("channels", "side"), [(64, 32), (512, 4)])
def test_convolution(compare, device, channels, side):
    images, grads = torch.randn(2, 32, channels, side, side, device=device)
    total = torch.zeros(channels, channels, 3, 3, device=device)
    compiled = torch.compile(convolution)
    compare(
        f"`accumulate_gradient_squares_`, 3 × 3 convolution, 32 × {channels} × {side} × {side}",
        {
            timing.OURS: lambda: ck.accumulate_gradient_squares_(total, images, grads, padding=1),
            "eager, a sample at a time": lambda: convolution(total, images, grads, 1),
            "eager, the whole batch": lambda: convolution(total, images, grads, 32),
            "`torch.compile`": lambda: compiled(total, images, grads, 32),
            "floor: the batch's plain weight gradient": lambda: torch.nn.grad.conv2d_weight(
                images, total.shape, grads, padding=1
            ),
        },
        rounds=5,
    )


def test_linear_layer_on_tokens(compare, device):
    inputs, grads = (torch.randn(16, 64, width, device=device) for width in (768, 3072))
    total, compiled = torch.zeros(3072, 768, device=device), torch.compile(stored_gradients)
    compare(
        "`accumulate_gradient_squares_`, linear layer of 3072 × 768, 16 × 64 tokens",
        {
            timing.OURS: lambda: ck.accumulate_gradient_squares_(total, inputs, grads),
            "eager, a sample at a time": lambda: stored_gradients(total, grads.mT, inputs, 1),
            "eager, the whole batch": lambda: stored_gradients(total, grads.mT, inputs, 16),
            "`torch.compile`": lambda: compiled(total, grads.mT, inputs, 16),
            "floor: the batch's plain weight gradient": lambda: (
                grads.flatten(0, 1).T @ inputs.flatten(0, 1)
            ),
        },
        rounds=5,
    )
