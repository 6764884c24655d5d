"""The built-in models: an MLP, a head alone, two stacks of convolutions, and three ResNets."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from clkernels.torch_private import has_hooks
from cltrain.errors import InputError


class FusedSequential(nn.Sequential):
    """An `nn.Sequential` that fuses a convolution with the BatchNorm and the ReLU after it."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            for layer in self:
                input = layer(input)
        else:
            input = self._fused(input)
        return input

    def _fused(self, inputs: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if layers and isinstance(layers[0], nn.BatchNorm2d):
                norm = layers.pop(0)
                relu = layers.pop(0) if layers and isinstance(layers[0], nn.ReLU) else None
                inputs = ck.nn.conv_norm_act(layer, norm, inputs, relu)
            else:
                inputs = layer(inputs)
        return inputs


def mlp(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """The network of the Split MNIST benchmark: two hidden layers of 100, with Xavier weights."""
    layers = [nn.Linear(math.prod(sample_shape), 100), nn.Linear(100, 100), nn.Linear(100, classes)]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def convnet(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """Three convolutions that each halve the image, then 256 features."""
    channels, *sides = sample_shape
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32), (32, 64)):
        layers += [*_convolution(before, after, 3, stride=2), nn.ReLU(inplace=True)]
    height, width = (min(4, math.ceil(side / 8)) for side in sides)
    if max(sides) > 32:
        layers.append(nn.AdaptiveAvgPool2d((height, width)))
    features = [nn.Flatten(), nn.Linear(64 * height * width, 256), nn.ReLU()]
    return FusedSequential(*layers, *features, nn.Linear(256, classes))


def alexnet(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """The five-layer AlexNet that continual learning uses for 32 × 32 (Serrà et al., 2018)."""
    channels, *sides = sample_shape
    if min(sides) < 23:
        raise InputError(f"alexnet needs 23 pixels a side, not {min(sides)}: give --image-size 32")
    layers: list[nn.Module] = []
    stages = (channels, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5)
    for before, after, kernel, dropout in stages:
        convolution = nn.Conv2d(before, after, kernel)
        layers += [convolution, nn.ReLU(), nn.Dropout(dropout), nn.MaxPool2d(2)]
        sides = [(side - kernel + 1) // 2 for side in sides]
    layers.append(nn.Flatten())
    for before in (256 * math.prod(sides), 2048):
        layers += [nn.Linear(before, 2048), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(2048, classes))


def identity(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """A linear head on the inputs and one constant.

    Most classifiers on frozen features compare directions. Beside the constant, two rows that
    differ only in their length have different directions too.
    """
    width = math.prod(sample_shape)
    constant = nn.ConstantPad1d((0, 1), 2 * math.sqrt(width))
    return nn.Sequential(nn.Flatten(), constant, nn.Linear(width + 1, classes))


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
    """ResNet-18 with a 3×3 stem. `width` is 64 in the usual network and 20 in the slim one."""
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
    """He et al. (2016): three stages of five blocks, with 16, 32 and 64 channels."""
    widths = [16] * 6 + [32] * 5 + [64] * 5
    blocks = list(map(Block, widths, widths[1:]))
    for block in blocks[5::5]:
        block.add_module("shortcut", _Subsample())
    stem = FusedSequential(*_convolution(sample_shape[0], 16, 3), nn.ReLU(inplace=True))
    head = nn.Linear(64, classes)
    model = nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    # As in PyCIL, the head's rows start at a norm of about 1. Weight aligning compares those norms.
    nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
    nn.init.zeros_(head.bias)
    return model
