"""The plain models: an MLP, two stacks of convolutions, and a head alone for features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import clkernels as ck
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
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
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
    for before, after, kernel, dropout in (
        (channels, 64, 4, 0.2),
        (64, 128, 3, 0.2),
        (128, 256, 2, 0.5),
    ):
        layers += [
            nn.Conv2d(before, after, kernel),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.MaxPool2d(2),
        ]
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
