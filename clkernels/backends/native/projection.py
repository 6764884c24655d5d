"""Two products, of which the second subtracts from the keys as it goes."""

import torch
from torch import Tensor

from clkernels.backends.native.product import product


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    flat = keys.dim() == 2  # a view costs more than it seems, with the caches cold
    rows, basis = (keys if flat else keys.reshape(-1, keys.shape[-1])).float(), basis.float()
    projected = rows.new_empty(keys.shape)
    product(
        product(rows, basis.T), basis, projected if flat else projected.view(rows.shape), rows, -1.0
    )
    return projected if keys.dtype is torch.float32 else projected.to(keys.dtype)
