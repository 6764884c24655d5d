import torch
from torch import Tensor

from clkernels.backends import list_steps
from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch, lists, partial_sums, scalar

# A thread's float64 sum is 8 bytes for every 1,024 that it reads. Not yet tuned. The Gram
# kernel's registers allow at most 256 threads.
TILE = Tile(threads=256, chunk=32768)
ADD_TILE = Tile(threads=256, chunk=8192)

Lists = list[list[Tensor]]


def cpu_dot(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
    total = modules.load("cpu").dot(lists(xs, ys), torch.get_num_threads())
    return torch.scalar_tensor(total, dtype=torch.float64, device="cpu")


def cpu_gram(rows: Lists) -> Tensor:
    sums = modules.load("cpu").gram(lists(*rows), torch.get_num_threads())
    return torch.tensor(sums, dtype=torch.float64, device="cpu").view(len(rows), len(rows))


def _cuda_tile(left: Lists, right: Lists) -> Tensor:
    side = 1 if len(left) == len(right) == 1 else list_steps.GRAM_SIDE
    operands = [some[n] if n < len(some) else [] for some in (left, right) for n in range(side)]
    partials = partial_sums(left[0], TILE, torch.float64, side, side)
    modules.load("cuda").dots(lists(*operands), partials.data_ptr(), launch(partials.device, TILE))
    return partials.sum(0)[: len(left), : len(right)]


def cuda_dot(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
    return _cuda_tile([xs], [ys])[0, 0]


def cuda_gram(rows: Lists) -> Tensor:
    return list_steps.gram_by_tiles(rows, _cuda_tile)


def cpu_add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    modules.load("cpu").multi_add(lists(sums, addends), float(alpha), torch.get_num_threads())


def cuda_add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    device = sums[0].device
    alpha = alpha.float() if alpha.device == device else alpha
    modules.load("cuda").multi_add(
        lists(sums, addends), scalar(alpha, device), launch(device, ADD_TILE)
    )
