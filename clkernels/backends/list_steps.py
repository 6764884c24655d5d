"""The steps in plain torch that the CUDA and the Triton kernels on lists both need."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

GRAM_SIDE = 4
"""The most lists on each side of one launch. It is `kGramSide` of csrc/common/dots.h."""

Lists = list[list[Tensor]]


def norms(params: list[Tensor], grads: list[Tensor]) -> Tensor:
    """The norm of each parameter and then of each gradient, in fp32."""
    return torch.stack(torch._foreach_norm(params + grads, dtype=torch.float32))


def gram_by_tiles(rows: Lists, dots: Callable[[Lists, Lists], Tensor]) -> Tensor:
    """The Gram matrix, from a kernel that multiplies a few lists with a few others."""
    gram = rows[0][0].new_empty(len(rows), len(rows), dtype=torch.float64)
    parts = [slice(start, start + GRAM_SIDE) for start in range(0, len(rows), GRAM_SIDE)]
    for left, right in itertools.combinations_with_replacement(parts, 2):
        gram[left, right] = tile = dots(rows[left], rows[right])
        if left != right:
            gram[right, left] = tile.T
    return gram
