"""Two products, the second of which subtracts in place. There is nothing else to fuse."""

import torch
from torch import Tensor


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    rows, basis = keys.reshape(-1, keys.shape[-1]).float(), basis.float()
    shares = torch.mm(rows, basis.T, out=rows.new_empty(len(rows), len(basis)))
    projected = rows.new_empty(keys.shape)
    torch.addmm(rows, shares, basis, alpha=-1, out=projected.view(rows.shape))
    return projected.to(keys.dtype)
