"""Times the CUDA kernels' tile sizes. The best belong in `TILE` of clkernels/backends/native/."""

import itertools
import statistics

import torch

import clkernels as ck
from bench import timing, workloads
from clkernels.backends.native import ascent, squares
from clkernels.backends.native.table import Tile


def sweep(title, module, run, bytes_moved):
    chosen, device = module.TILE, torch.device("cuda")
    print(f"\n{title}\n\n| Threads | Chunk | µs | GB/s |\n|--:|--:|--:|--:|")
    for tile in itertools.product((128, 256, 512), (1024, 2048, 4096, 8192, 16384, 65536)):
        module.TILE = Tile(*tile)
        replay = timing.replayed(run)
        seconds = statistics.median(timing.time_once(replay, device, 20) for _ in range(5))
        mark = " (current)" if tile == chosen else ""
        speed = bytes_moved / seconds / 1e9
        print(f"| {tile[0]} | {tile[1]}{mark} | {1e6 * seconds:.1f} | {speed:.0f} |")
    module.TILE = chosen


if __name__ == "__main__":
    name, shapes = workloads.parameter_shapes(torch.device("cuda"))
    operands = workloads.ascent_operands(shapes, torch.device("cuda"))
    values = [torch.randn(4, *shape, device="cuda") for shape in shapes]
    size = sum(param.nbytes for param in operands[0])
    with ck.use_backend("cuda"):
        sweep(
            f"fisher_ascent_, {name}",
            ascent,
            lambda: ck.fisher_ascent_(*operands, lr=1e-3, damping=1.0),
            4 * size,
        )
        sweep(
            f"accumulate_squares_, {name}",
            squares,
            lambda: ck.accumulate_squares_(operands[2], values),
            6 * size,
        )
