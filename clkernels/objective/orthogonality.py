"""The penalty of O-LoRA (Wang et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def orthogonality_penalty(old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
    """Σ|A_old·A_newᵀ|, over all entries and layers. It is 0 where the rows are orthogonal.

    Args:
        old: for each layer, the rows [k, d] of all earlier adapters' A.
        new: for each layer, the A [r, d] that trains.
    """
    if not new or len(old) != len(new):
        raise ValueError(f"old and new need one matrix a layer, but have {len(old)} and {len(new)}")
    with torch.autocast(new[0].device.type, enabled=False):
        wide = torch.promote_types(new[0].dtype, torch.float32)
        products = [(a.to(wide) @ b.to(wide).T).flatten() for a, b in zip(old, new, strict=True)]
        return torch.cat([product.to(new[0].device) for product in products]).abs().sum()
