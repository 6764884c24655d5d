import torch
from torch import Tensor

from clkernels.backends import list_steps
from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch, lists, scalar

# Eight 16-byte accesses a thread spread the cost of finding the block's tensor, and ViT-B still
# makes 10,000 blocks. Chosen by that reasoning; bench/sweep_tiles.py measures the alternatives.
TILE = Tile(threads=256, chunk=8192)


def cpu(operands: list[list[Tensor]], scalars: list[Tensor], rng: Tensor, normalize: bool) -> None:
    modules.load("cpu").fisher_ascent(
        lists(*operands),
        *map(Tensor.item, scalars),
        rng.data_ptr(),
        normalize,
        torch.get_num_threads(),
    )


def cuda(operands: list[list[Tensor]], scalars: list[Tensor], rng: Tensor, normalize: bool) -> None:
    norms = list_steps.norms(*operands[:2]) if normalize else None
    # Named, so that a converted scalar outlives the launch.
    scalars = [value.float() if value.device == rng.device else value for value in scalars]
    modules.load("cuda").fisher_ascent(
        lists(*operands),
        *(scalar(value, rng.device) for value in scalars),
        rng.data_ptr(),
        0 if norms is None else norms.data_ptr(),
        launch(rng.device, TILE),
    )
