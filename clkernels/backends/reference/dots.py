import torch
from torch import Tensor


def dots(left: list[list[Tensor]], right: list[list[Tensor]]) -> Tensor:
    """Each left list's dot product with each right one, in float64 where the device has it."""
    dtype = torch.float32 if left[0][0].is_mps else torch.float64

    def dot(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
        return torch.stack([(x.to(dtype) * y).sum() for x, y in zip(xs, ys, strict=True)]).sum()

    return torch.stack([torch.stack([dot(xs, ys) for ys in right]) for xs in left])


def add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    for total, addend in zip(sums, addends, strict=True):
        dtype = torch.promote_types(torch.result_type(total, addend), torch.float32)
        total.copy_(total + alpha.reshape(()).to(dtype) * addend.to(dtype))
