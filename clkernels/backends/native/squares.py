import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch, lists

# A thread already loops over the rows, so it takes few columns and small layers fill the GPU.
TILE = Tile(threads=128, chunk=1024)


def cpu(totals: list[Tensor], values: list[Tensor]) -> None:
    modules.load("cpu").accumulate_squares(
        lists(totals, values), len(values[0]), torch.get_num_threads()
    )


def cuda(totals: list[Tensor], values: list[Tensor]) -> None:
    modules.load("cuda").accumulate_squares(
        lists(totals, values), len(values[0]), launch(totals[0].device, TILE)
    )
