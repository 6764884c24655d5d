"""Times the GPU kernels' tile sizes. The best belong in the `TILE` constants of the backends."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

import clkernels as ck
from bench import timing, workloads
from clkernels.backends.native import ascent, dots, penalty, squares
from clkernels.backends.native.table import Tile
from clkernels.backends.triton import launching

DEVICE = torch.device("cuda")
LIST_TILES = [
    *itertools.starmap(Tile, itertools.product((128, 256, 512), (1024, 4096, 8192, 32768)))
]
PRODUCT_TILES = {
    "small": [
        launching.Tile(16, 16, 64, 2, 3),
        launching.Tile(16, 64, 64, 4, 3),
        launching.Tile(64, 32, 32, 4, 3),
    ],
    "large": [
        launching.Tile(128, 64, 32, 8, 3),
        launching.Tile(128, 128, 32, 8, 3),
        launching.Tile(64, 128, 32, 4, 2),
    ],
}


def sweep(
    title: str, holder: dict[str, Any], key: str, tiles: Sequence[object], run: timing.Contender
) -> None:
    print(f"\n{title}, now {holder[key]}\n\n| Tile | µs |\n|---|--:|")
    for tile in dict.fromkeys([holder[key], *tiles]):
        with mock.patch.dict(holder, {key: tile}):
            replay = timing.replayed(run)
        seconds = statistics.median(timing.time_once(replay, DEVICE, 20) for _ in range(5))
        print(f"| {tile} | {1e6 * seconds:.1f} |", flush=True)


def sweep_lists() -> None:
    name, shapes = workloads.parameter_shapes(DEVICE)
    operands = workloads.ascent_operands(shapes, DEVICE)
    values = [torch.randn(4, *shape, device=DEVICE) for shape in shapes]
    grads = [torch.zeros_like(param) for param in operands[0]]
    runs = {
        ascent: lambda: ck.fisher_ascent_(*operands, lr=1e-3, damping=1.0),
        squares: lambda: ck.accumulate_squares_(operands[2], values),
        penalty: lambda: ck.quadratic_penalty_(grads, *operands, weight=1e-3),
        dots: lambda: ck.multi_dot(*operands[:2]),
    }
    for module, run in runs.items():
        sweep(f"{module.__name__}, {name}", vars(module), "TILE", LIST_TILES, run)


def sweep_products(size: str, rows: int) -> None:
    features, vertices = (torch.randn(count, 768, device=DEVICE) for count in (rows, 1000))
    title = f"etf_classify, {rows} × 768, 1,000 classes"
    sweep(
        title,
        launching.TILES,
        size,
        PRODUCT_TILES[size],
        lambda: ck.etf_classify(features, vertices),
    )


if __name__ == "__main__":
    with ck.use_backend("cuda"):
        sweep_lists()
    with ck.use_backend("triton"):
        sweep_products("small", 64)
        sweep_products("large", 4096)
