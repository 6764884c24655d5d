"""Two products, of which the second also subtracts. Their `out=` form is never autocast."""

import torch
from torch import Tensor


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    flat = keys.dim() == 2  # a view costs more than it seems, with the caches cold
    rows, basis = (keys if flat else keys.reshape(-1, keys.shape[-1])).float(), basis.float()
    shares = rows.new_empty(rows.shape[0], basis.shape[0])
    projected = rows.new_empty(keys.shape)
    out = projected if flat else projected.view(rows.shape)
    torch.addmm(rows, torch.mm(rows, basis.T, out=shares), basis, alpha=-1, out=out)
    return projected if keys.dtype is torch.float32 else projected.to(keys.dtype)
