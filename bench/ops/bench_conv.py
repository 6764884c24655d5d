"""`conv3x3` and `accelerate` on convolutions. On a GPU both are cuDNN's, so there is no row."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision

import clkernels as ck
from bench import timing

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)
LAST = torch.channels_last


def contenders(samples, inputs, outputs, height, width, stride, layout=LAST):
    shapes = (samples, inputs, height, width), (outputs, inputs, 3, 3)
    operands = [torch.randn(shape).to(memory_format=layout).requires_grad_() for shape in shapes]
    upstream = F.conv2d(*operands, None, stride, 1).detach()
    return {
        timing.OURS: lambda: torch.autograd.grad(
            ck.conv3x3(*operands, stride=stride), operands, upstream
        ),
        "eager": lambda: torch.autograd.grad(
            F.conv2d(*operands, None, stride, 1), operands, upstream
        ),
    }


@pytest.mark.parametrize(
    ("samples", "channels", "side", "stride"),
    [(96, 64, 32, 1), (96, 512, 4, 1), (96, 128, 16, 2), (20, 20, 32, 1), (128, 16, 32, 1)],
)
def test_layer(compare, device, samples, channels, side, stride):
    tiles, points = samples * (side // stride // 4) ** 2, 36 if stride == 1 else 81
    floor = timing.at_best_product_rate(3 * 2 * tiles * points * channels * stride * channels)
    compare(
        f"`conv3x3` and both gradients, {samples} × {channels} × {side} × {side}, stride {stride}",
        contenders(samples, channels, stride * channels, side, side, stride)
        | {"floor: Winograd's products at the best rate": floor},
    )


@pytest.mark.parametrize("seed", range(24))
def test_drawn_shape(compare, device, seed):
    """The kernel was not tuned on these. Half have a batch of one, and a third are NCHW."""
    draw = random.Random(seed)
    inputs, outputs = (round(3 * (1000 / 3) ** draw.random()) for _ in range(2))
    samples, side = 1 if seed % 2 else draw.randrange(2, 20), 2 * draw.randrange(1, 20) + 1
    layout = LAST if seed % 3 else torch.contiguous_format
    compare(
        f"`conv3x3` and both gradients, {samples} × {inputs} × {side} × {side} to {outputs}",
        contenders(samples, inputs, outputs, side, side, 1, layout),
        rounds=9,
    )


@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format], ids=["last", "first"])
def test_torchvision_resnet(compare, device, layout):
    model = torchvision.models.resnet18().to(memory_format=layout)
    images, labels = torch.randn(16, 3, 224, 224).to(memory_format=layout), torch.arange(16)

    def stepping(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()

        return step

    name = "channels-last" if layout is LAST else "NCHW"
    compare(
        f"`accelerate`, a step of torchvision's ResNet-18 on 16 × 224 × 224, {name}",
        {
            timing.OURS: stepping(ck.nn.accelerate(copy.deepcopy(model))),
            "eager": stepping(model),
        },
        rounds=5,
    )
