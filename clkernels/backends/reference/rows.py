"""What the ops on rows of features share."""

import functools

import torch
from torch import Tensor


def result_dtype(*tensors: Tensor | None) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors if tensor is not None)
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Unit rows, and 1/‖row‖ as a column. Both are 0 for a row of zeros, as are their gradients."""
    inverse = inverse_root(rows.square().sum(-1, keepdim=True))
    return rows * inverse, inverse


def inverse_root(squares: Tensor) -> Tensor:
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).rsqrt())


def first_best(scores: Tensor) -> Tensor:
    """Each row's argmax, in which NaN counts as infinity."""
    return scores.nan_to_num(nan=torch.inf, posinf=torch.inf).argmax(1)


def product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right
