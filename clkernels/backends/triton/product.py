"""Matrix products whose result is stored. They are cuBLAS's, which also fills the GPU at a training
batch, where tiles of ours would make only a few programs."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in fp32, whatever the operands' dtypes and whether autocast is on."""
    out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    if left.is_cuda and left.dtype is right.dtype and left.element_size() == 2:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)  # on 16-bit tensor cores
    return torch.mm(left.float(), right.float(), out=out)
