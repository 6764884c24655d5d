import torch
from torch import Tensor


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """scale·left·right + addend, where `addend` is a matrix, which may be `out`, or one row.

    The `out=` form of a product is never autocast.
    """
    out = left.new_empty(left.shape[0], right.shape[1]) if out is None else out
    if addend is not None:
        return torch.addmm(addend, left, right, alpha=scale, out=out)
    torch.mm(left, right, out=out)
    return out if scale == 1 else out.mul_(scale)
