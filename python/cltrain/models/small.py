"""Models that train in seconds on a CPU."""

import math
from collections.abc import Sequence

from torch import nn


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
    return nn.Sequential(*layers, *features, nn.Linear(256, classes))
