import torch
from torch import Tensor

from clkernels.backends.triton.product import product


def project_keys(keys: Tensor, basis: Tensor) -> Tensor:
    rows, out = keys.reshape(-1, keys.shape[-1]), keys.new_empty(keys.shape, dtype=torch.float32)
    shares = product(rows, basis.T)
    torch.addmm(rows.float(), shares, basis.float(), alpha=-1, out=out.view(rows.shape))
    return out.to(keys.dtype)
