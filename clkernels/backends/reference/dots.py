import torch
from torch import Tensor


def dot(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
    """In float64 where the device has it."""
    dtype = torch.float32 if xs[0].is_mps else torch.float64
    return torch.stack([(x.to(dtype) * y).sum() for x, y in zip(xs, ys, strict=True)]).sum()


def gram(rows: list[list[Tensor]]) -> Tensor:
    indices = range(len(rows))
    upper = {(i, j): dot(rows[i], rows[j]) for i in indices for j in indices[i:]}
    return torch.stack(
        [torch.stack([upper[min(i, j), max(i, j)] for j in indices]) for i in indices]
    )


def add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    for total, addend in zip(sums, addends, strict=True):
        dtype = torch.promote_types(torch.result_type(total, addend), torch.float32)
        total.copy_(total + alpha.reshape(()).to(dtype) * addend.to(dtype))
