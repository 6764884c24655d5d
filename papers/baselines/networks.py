"""The MNIST networks of these sweep files. Run those from the folder that holds papers/."""

from functools import partial

from torch import nn


def dropout_mlp(classes: int) -> nn.Module:
    """Avalanche's network for MIR: one hidden layer of 400, half of which is dropped."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Dropout(0.5), nn.Linear(400, classes)
    )


def _normalised_mlp(width: int, classes: int) -> nn.Module:
    """GDumb's network: two hidden layers, and BatchNorm after each layer, the last one too."""
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in ((784, width), (width, width), (width, classes)):
        layers += [nn.Linear(before, after, bias=False), nn.BatchNorm1d(after, 1e-6), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


gdumb_100, gdumb_400 = partial(_normalised_mlp, 100), partial(_normalised_mlp, 400)
