"""The memory between the four products of `kfac_ascent_`."""

import functools
import math
import threading
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

# Layers of one shape share their products if their factors are at most this wide. Stacking copies
# the factors, which pays only where a product is too small to fill the device.
_WIDEST_STACKED = {"cpu": 128}
_WIDEST_STACKED_ON_DEVICE = 1025


class Layout(NamedTuple):
    weights: tuple[tuple[int, ...], ...]
    biased: tuple[int, ...]
    """The layers that have a bias."""
    dtype: torch.dtype
    device: torch.device

    def matrices(self) -> list[tuple[int, int]]:
        """Each layer's [out, in], with its bias as one more input."""
        biased = set(self.biased)
        return [(s[0], math.prod(s[1:]) + (n in biased)) for n, s in enumerate(self.weights)]


class Workspace:
    """One block of memory, seen in three ways."""

    def __init__(self, layout: Layout, groups: list[list[int]]) -> None:
        shapes = layout.matrices()
        # Each group starts at a multiple of 64 bytes, as the quickest products need.
        sizes = [len(group) * math.prod(shapes[group[0]]) for group in groups]
        padded = [-(-size // 16) * 16 for size in sizes]
        self.flat = torch.empty(sum(padded), dtype=layout.dtype, device=layout.device)
        self.stacks: list[Tensor] = []
        """For each group: [layers, out, in], or [out, in] for a layer that is alone."""
        by_layer: dict[int, Tensor] = {}
        for group, size, part in zip(groups, sizes, self.flat.split(padded), strict=True):
            stack = part[:size].view(len(group), *shapes[group[0]])
            self.stacks.append(stack.squeeze(0))
            by_layer.update(zip(group, stack, strict=True))
        self.matrices = [by_layer[layer] for layer in range(len(shapes))]
        pairs = zip(self.matrices, layout.weights, strict=True)
        self.parts = [matrix[:, : math.prod(shape[1:])].view(shape) for matrix, shape in pairs]
        """In the shapes of the weights, and then of the biases."""
        self.parts += [self.matrices[layer][:, -1] for layer in layout.biased]


Plan = tuple[list[list[int]], Workspace, Workspace]


def plan(layout: Layout) -> Plan:
    """The groups of layers that share their products, and two workspaces to pass between."""
    widest = _WIDEST_STACKED.get(layout.device.type, _WIDEST_STACKED_ON_DEVICE)
    if layout.device.type != "cpu":  # torch's allocator reuses the memory, and knows its stream
        return _plan(layout, widest)
    return _kept_plan(layout, widest, threading.get_ident(), torch.is_inference_mode_enabled())


def _plan(layout: Layout, widest: int) -> Plan:
    alike: dict[object, list[int]] = defaultdict(list)
    for layer, shape in enumerate(layout.matrices()):
        alike[shape if max(shape) <= widest else layer].append(layer)
    groups = list(alike.values())
    return groups, Workspace(layout, groups), Workspace(layout, groups)


@functools.lru_cache(maxsize=1)
def _kept_plan(layout: Layout, widest: int, _thread: int, _inference: bool) -> Plan:
    """Fresh memory would cost a page fault for every few kilobytes."""
    return _plan(layout, widest)


def noise_space(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Room for one layer's noise, and as many zeros, which must stay zeros."""
    make = _kept_noise_space if device.type == "cpu" else _noise_space
    return make(count, dtype, device, threading.get_ident(), torch.is_inference_mode_enabled())


def _noise_space(
    count: int, dtype: torch.dtype, device: torch.device, _thread: int, _inference: bool
) -> tuple[Tensor, Tensor]:
    zeros = torch.zeros(count, dtype=dtype, device=device)
    return torch.empty_like(zeros), zeros


_kept_noise_space = functools.lru_cache(maxsize=1)(_noise_space)
