import torch
from torch import Tensor

from clkernels.backends.triton.product import product


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    rows = keys.reshape(-1, keys.shape[-1])
    shares = product(rows, basis, rows.new_empty(len(rows), len(basis), dtype=torch.float32))
    return product(shares, basis.T, keys.new_empty(keys.shape), base=rows)
