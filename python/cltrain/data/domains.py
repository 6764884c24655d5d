"""Domain-incremental tasks: each has all classes, under its own permutation or rotation."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.samples import Change
from cltrain.errors import InputError

_ROTATED_AT_ONCE = 4096


def changes(scenario: str, tasks: int, inputs: Tensor, seed: int) -> list[Change]:
    """The permutation or rotation of each task, for its training and test samples alike."""
    generator = torch.Generator().manual_seed(seed)
    if scenario == "permuted":
        places = math.prod(inputs.shape[2 if inputs.dim() == 4 else 1 :])
        orders = (torch.randperm(places, generator=generator) for _ in range(tasks))
        return [functools.partial(_permuted, order) for order in orders]
    if inputs.dim() != 4:
        raise InputError(
            f"--scenario rotated needs images, not samples of {tuple(inputs.shape[1:])}"
        )
    angles = math.pi * torch.rand(tasks, generator=generator, dtype=torch.float64)
    return [functools.partial(rotated, angle) for angle in angles.tolist()]


def _permuted(order: Tensor, inputs: Tensor) -> Tensor:
    """Permutes the pixels, and keeps the channels of each pixel together."""
    return (
        inputs.reshape(-1, len(order)).index_select(1, order.to(inputs.device)).view(inputs.shape)
    )


def rotated(angle: float, images: Tensor) -> Tensor:
    """Rotates images anticlockwise about their centre. The corners become black."""
    _, _, height, width = images.shape
    cos, sin = math.cos(angle), math.sin(angle)
    turn = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(turn, [1, 1, height, width], align_corners=False).to(images.device)
    parts = []
    for part in images.split(_ROTATED_AT_ONCE):
        turned = F.grid_sample(
            part.float(), grid.expand(len(part), -1, -1, -1), align_corners=False
        )
        parts.append((turned if part.is_floating_point() else turned.round_()).to(part.dtype))
    return torch.cat(parts)
