"""The ResNets for small images: ResNet-18 with a 3×3 stem, and ResNet-32 (He et al., 2016)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from clkernels.torch_private import has_hooks
from cltrain.models.small import FusedSequential


def _convolution(before: int, after: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(after)]


class Block(nn.Module):
    """Two convolutions and a shortcut. A block that widens the image's channels halves its size."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.first = FusedSequential(*_convolution(before, after, 3, stride), nn.ReLU(inplace=True))
        self.second = nn.Sequential(*_convolution(after, after, 3))
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else FusedSequential(*_convolution(before, after, 1, stride))
        )
        # This ReLU is a module, so that a hook can read the features before it.
        self.relu = nn.ReLU(inplace=True)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._unfused(inputs)
        else:  # TorchScript leaves out only a branch, not the rest of a function.
            return self._unfused(inputs) if has_hooks(self.second) else self._fused(inputs)

    def _unfused(self, inputs: Tensor) -> Tensor:
        return self.relu(self.second(self.first(inputs)) + self.shortcut(inputs))

    def _fused(self, inputs: Tensor) -> Tensor:
        convolution, norm = self.second
        hidden = self.first(inputs)
        return ck.nn.conv_norm_act(convolution, norm, hidden, self.relu, self.shortcut(inputs))


def resnet18(channels: int, classes: int, width: int) -> nn.Module:
    """`width` is 64 in the usual network and 20 in the slim one."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        FusedSequential(*_convolution(channels, width, 3), nn.ReLU(inplace=True)),
        nn.Identity(),  # stored state dicts number the blocks from 2
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )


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
