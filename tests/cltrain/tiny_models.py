"""The models of the stored runs in format_1/methods. Their checkpoints name them, so they stay."""

from torch import nn


def network(classes):
    layers = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 8)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(8, classes))


def vit(classes):
    from timm.models import VisionTransformer

    sizes = {"embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 1}
    return VisionTransformer(4, 2, num_classes=classes, **sizes)
