import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch, lists, partial_sums, scalar

# A thread's float64 sum is 8 bytes for every 1,024 that it reads. Not yet tuned. The Gram
# kernel's registers allow at most 256 threads.
TILE = Tile(threads=256, chunk=32768)
ADD_TILE = Tile(threads=256, chunk=8192)
SIDE = 4
"""`kGramSide` of csrc/common/dots.h: the most lists on each side of one call."""

Lists = list[list[Tensor]]


def _tile(left: Lists, right: Lists) -> tuple[int, Lists]:
    side = 1 if len(left) == len(right) == 1 else SIDE
    return side, [some[n] if n < len(some) else [] for some in (left, right) for n in range(side)]


def cpu(left: Lists, right: Lists) -> Tensor:
    side, operands = _tile(left, right)
    sums = modules.load("cpu").dots(lists(*operands), torch.get_num_threads())
    rows = [sums[row * side :][: len(right)] for row in range(len(left))]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def cuda(left: Lists, right: Lists) -> Tensor:
    side, operands = _tile(left, right)
    partials = partial_sums(left[0], TILE, torch.float64, side, side)
    modules.load("cuda").dots(lists(*operands), partials.data_ptr(), launch(partials.device, TILE))
    return partials.sum(0)[: len(left), : len(right)]


def cpu_add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    modules.load("cpu").multi_add(lists(sums, addends), float(alpha), torch.get_num_threads())


def cuda_add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    device = sums[0].device
    alpha = alpha.float() if alpha.device == device else alpha
    modules.load("cuda").multi_add(
        lists(sums, addends), scalar(alpha, device), launch(device, ADD_TILE)
    )
