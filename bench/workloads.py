"""The parameter lists that the list ops are timed on."""

import torch
import torchvision

from cltrain import models


def parameter_shapes(device: torch.device) -> tuple[str, list[torch.Size]]:
    """ResNet-18's on the CPU (11.2 M weights), and ViT-B's on a GPU (86.6 M)."""
    with torch.device("meta"):
        if device.type == "cpu":
            name, model = "ResNet-18", models.build("resnet18", (3, 32, 32), 10)
        else:
            name, model = "ViT-B", torchvision.models.vit_b_16()
    return name, [param.shape for param in model.parameters()]


def ascent_operands(shapes: list[torch.Size], device: torch.device) -> list[list[torch.Tensor]]:
    """Parameters, gradients and Fishers."""
    draws = (torch.randn, torch.randn, torch.rand)
    return [[draw(shape, device=device) for shape in shapes] for draw in draws]
