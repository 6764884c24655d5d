import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch, lists, partial_sums, scalar

# A thread's partial sum is one more store for every 64 elements that it reads. Not yet tuned.
TILE = Tile(threads=256, chunk=16384)


def cpu(operands: list[list[Tensor]], weight: Tensor, adds: bool) -> Tensor:
    threads = torch.get_num_threads()
    value = modules.load("cpu").quadratic_penalty(lists(*operands), float(weight), adds, threads)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu").float()


def cuda(operands: list[list[Tensor]], weight: Tensor, adds: bool) -> Tensor:
    device, partials = operands[0][0].device, partial_sums(operands[0], TILE, torch.float32)
    weight = weight.float() if weight.device == device else weight
    modules.load("cuda").quadratic_penalty(
        lists(*operands), scalar(weight, device), adds, partials.data_ptr(), launch(device, TILE)
    )
    return partials.sum()
