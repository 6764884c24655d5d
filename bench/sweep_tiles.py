"""Times the GPU kernels' tile sizes. The best belong in the `TILE` constants of the backends."""

import importlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

import clkernels as ck
from bench import timing, workloads
from clkernels.backends.native.table import Tile
from clkernels.backends.triton import etf, launching, lists

DEVICE = torch.device("cuda")
LIST_TILES = [
    *itertools.starmap(Tile, itertools.product((128, 256, 512), (1024, 4096, 8192, 32768)))
]
TRITON_TILES = [
    lists.Tile(block * blocks, block, warps)
    for block, warps in ((512, 4), (1024, 4), (1024, 8), (2048, 8))
    for blocks in (1, 4, 16)
]
PRODUCT_TILES = {
    "small": [
        launching.Tile(16, 16, 64, 2, 3),
        launching.Tile(16, 64, 64, 4, 3),
        launching.Tile(64, 32, 32, 4, 3),
    ],
    "large": [
        launching.Tile(64, 64, 32, 4, 3),
        launching.Tile(128, 64, 32, 8, 3),
        launching.Tile(128, 128, 32, 8, 3),
        launching.Tile(64, 128, 32, 4, 2),
    ],
}

Sweep = tuple[str, dict[object, float]]
"""A title, and the seconds with each tile. The first is the one in use."""


def sweep(
    title: str, holder: dict[str, Any], key: str, tiles: Sequence[object], run: timing.Contender
) -> Sweep:
    seconds = {}
    for tile in dict.fromkeys([holder[key], *tiles]):
        with mock.patch.dict(holder, {key: tile}):
            replay = timing.replayed(run)
        seconds[tile] = statistics.median(timing.time_once(replay, DEVICE, 20) for _ in range(5))
    return title, seconds


def sweep_lists(backend: str, package: str, tiles: Sequence[object]) -> Iterator[Sweep]:
    name, shapes = workloads.parameter_shapes(DEVICE)
    operands = workloads.ascent_operands(shapes, DEVICE)
    values = [torch.randn(4, *shape, device=DEVICE) for shape in shapes]
    grads = [torch.zeros_like(param) for param in operands[0]]
    runs = {
        "ascent": lambda: ck.fisher_ascent_(*operands, lr=1e-3, damping=1.0),
        "squares": lambda: ck.accumulate_squares_(operands[2], values),
        "penalty": lambda: ck.quadratic_penalty_(grads, *operands, weight=1e-3),
        "dots": lambda: ck.multi_dot(*operands[:2]),
    }
    for family, run in runs.items():
        module = importlib.import_module(f"clkernels.backends.{package}.{family}")
        with ck.use_backend(backend):
            yield sweep(f"`{package}/{family}`, {name}", vars(module), "TILE", tiles, run)


def sweep_products(size: str, rows: int) -> Sweep:
    features, vertices = (torch.randn(count, 768, device=DEVICE) for count in (rows, 1000))
    title, tiles = f"`etf_classify`, {rows} × 768, 1,000 classes", PRODUCT_TILES[size]
    with ck.use_backend("triton"), mock.patch.object(etf, "MOST_SCORES", 0):
        return sweep(
            title, launching.TILES, size, tiles, lambda: ck.etf_classify(features, vertices)
        )


def sweeps() -> Iterator[Sweep]:
    yield from sweep_lists("triton", "triton", TRITON_TILES)
    yield sweep_products("small", 64)
    yield sweep_products("large", 4096)
    yield from sweep_lists("cuda", "native", LIST_TILES)


if __name__ == "__main__":
    for heading, times in sweeps():
        print(f"\n{heading}\n\n| Tile | µs |\n|---|--:|")
        print(*(f"| {tile} | {1e6 * time:.1f} |" for tile, time in times.items()), sep="\n")
