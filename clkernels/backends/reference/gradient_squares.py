"""The squares of a convolution's per-sample weight gradients, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The most elements of per-sample gradients or of patches that exist at a time (64 MB in fp32),
# unless one sample has more.
_MOST_ELEMENTS = 1 << 24


class Geometry(NamedTuple):
    """How a convolution's kernel moves over an image. Each pair is (vertical, horizontal)."""

    stride: tuple[int, int]
    padding_before: tuple[int, int]
    padding_after: tuple[int, int]
    dilation: tuple[int, int]


def accumulate_gradient_squares_(
    total: Tensor, inputs: Tensor, grads: Tensor, geometry: Geometry
) -> None:
    """Adds to a contiguous total [O, C, kh, kw], for inputs [B, C, H, W] and grads [B, O, h, w]."""
    (top, left), (bottom, right) = geometry.padding_before, geometry.padding_after
    flat, positions = total.flatten(1), grads[0, 0].numel()
    count = max(1, _MOST_ELEMENTS // (flat.shape[1] * max(len(flat), positions)))
    with torch.autocast(total.device.type, enabled=False):
        for images, gradients in zip(inputs.split(count), grads.split(count), strict=True):
            padded = F.pad(images.to(total.dtype), (left, right, top, bottom))
            patches = F.unfold(padded, total.shape[2:], geometry.dilation, 0, geometry.stride)
            flat += (gradients.to(total.dtype).flatten(2) @ patches.mT).square_().sum(0)
