"""The ResNet-32 for CIFAR (He et al., 2016), as iCaRL's protocol and PyCIL use it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from cltrain.models.resnet import Block
from cltrain.models.small import FusedSequential


class _Subsample(nn.Module):
    """A shortcut without parameters: every second pixel, and as many channels of zeros again."""

    def forward(self, inputs: Tensor) -> Tensor:
        # With the channels last here, the result and the gradient have them last in memory too.
        pixels = inputs.permute(0, 2, 3, 1)[:, ::2, ::2]
        return F.pad(pixels, (0, inputs.shape[1])).permute(0, 3, 1, 2)


def resnet32(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """Three stages of five blocks, with 16, 32 and 64 channels."""
    widths = [16] * 6 + [32] * 5 + [64] * 5
    blocks = list(map(Block, widths, widths[1:]))
    for block in blocks[5::5]:
        block.add_module("shortcut", _Subsample())
    convolution = nn.Conv2d(sample_shape[0], 16, 3, padding=1, bias=False)
    stem = FusedSequential(convolution, nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    head = nn.Linear(64, classes)
    model = nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    # As in PyCIL, the head's rows start at a norm of about 1. Weight aligning compares those norms.
    nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
    nn.init.zeros_(head.bias)
    return model
