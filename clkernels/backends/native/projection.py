"""One fused kernel where the basis fits in the cache, and otherwise two of torch's products."""

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address, matrix, with_dense_rows

_LARGEST_FUSED_BASIS = 200_000
# For fewer keys, laying out the basis takes longer than the products.
_FEWEST_FUSED_KEYS = 8


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    flat = keys.dim() == 2  # a view costs more than it seems, with the caches cold
    rows, basis = (keys if flat else keys.reshape(-1, keys.shape[-1])).float(), basis.float()
    projected, module = rows.new_empty(keys.shape), modules.load("cpu")
    pays = basis.numel() <= _LARGEST_FUSED_BASIS and len(rows) >= _FEWEST_FUSED_KEYS
    if pays and not module.is_portable():
        rows, basis, threads = with_dense_rows(rows), basis.contiguous(), torch.get_num_threads()
        module.project_keys(
            matrix(rows), *rows.shape, address(basis), len(basis), address(projected), threads
        )
    else:  # The `out=` form of a product is never autocast.
        shares = torch.mm(rows, basis.T, out=rows.new_empty(len(rows), len(basis)))
        torch.addmm(rows, shares, basis, alpha=-1, out=projected.view(rows.shape))
    return projected if keys.dtype is torch.float32 else projected.to(keys.dtype)
