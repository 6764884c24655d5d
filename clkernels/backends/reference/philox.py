"""Philox4x32-10 and Box-Muller in plain torch. Words are held in int64."""

import math

import torch
from torch import Tensor

NOISE, ROUNDING = 0, 1
_WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], key0: Tensor, key1: Tensor) -> list[Tensor]:
    x0, x1, x2, x3 = counter
    for _ in range(10):
        # A product may wrap around in int64, which leaves all of its 64 bits right.
        first, second = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x2 = (second >> 32 ^ x1 ^ key0) & _WORD, (first >> 32 ^ x3 ^ key1) & _WORD
        x1, x3 = second & _WORD, first & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [x0, x1, x2, x3]


def words_of(seed: Tensor, offset: Tensor, place: int, purpose: int, group: Tensor) -> list[Tensor]:
    counter = [
        group & _WORD,
        group >> 32 | place << 8 | purpose << 31,
        offset & _WORD,
        offset >> 32 & _WORD,
    ]
    return philox(counter, seed & _WORD, seed >> 32 & _WORD)


def words(rng: Tensor, place: int, purpose: int, start: int, count: int) -> Tensor:
    """The words of elements `start` (a multiple of 4) onward, rounded up to whole groups."""
    group = torch.arange(start // 4, (start + count + 3) // 4, device=rng.device)
    return torch.stack(words_of(rng[0], rng[1], place, purpose, group), dim=1).flatten()


def normals(rng: Tensor, place: int, start: int, count: int, dtype: torch.dtype) -> Tensor:
    first, second = (words(rng, place, NOISE, start, count) >> 8).to(dtype).view(-1, 2).unbind(1)
    radius = (-2 * ((first + 1) / 2**24).log()).sqrt()
    angle = second * (2 * math.pi / 2**24)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).flatten()[:count]
