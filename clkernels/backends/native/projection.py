"""Two products and a subtraction in place. There is nothing else to fuse."""

import torch
from torch import Tensor


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    rows, basis = keys.reshape(-1, keys.shape[-1]).float(), basis.float()
    shares = torch.mm(rows, basis.T, out=rows.new_empty(len(rows), len(basis)))
    projected = rows.new_empty(keys.shape)
    inside = torch.mm(shares, basis, out=projected.view(rows.shape))
    torch.sub(rows, inside, out=inside)
    return projected.to(keys.dtype)
