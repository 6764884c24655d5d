"""ResNet-18 for small images: a 3×3 stem and no pooling after it."""

from torch import Tensor, nn


def _convolution(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.first = _convolution(before, after, 3, stride)
        self.second = _convolution(after, after, 3)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(before, after, 1, stride)
        # A module, so that the features before it can be read.
        self.relu = nn.ReLU(inplace=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.relu(self.second(self.first(inputs).relu_()) + self.shortcut(inputs))


def resnet18(channels: int, classes: int, width: int) -> nn.Module:
    """`width` is 64 in the usual network and 20 in the slim one."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        _convolution(channels, width, 3),
        nn.ReLU(inplace=True),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
