"""Choosing the samples that stand best for their class (Welling, 2009; Rebuffi et al., 2017)."""

import torch
from torch import Tensor


@torch.no_grad()
def herd(features: Tensor, count: int) -> Tensor:
    """Picks rows one by one, to keep the mean of the picks nearest to that of all rows.

    Args:
        features: [..., n, d]. Leading dimensions, such as classes, are herded each on its own.
        count: how many rows to pick. At most n are.

    Returns:
        [..., min(count, n)]: the rows in the order of choice, so that any first part is a choice.
    """
    if features.dim() < 2 or not features.shape[-2] or count < 1:
        raise ValueError(
            f"herd picks at least 1 row of [..., n, d], not {count} of {tuple(features.shape)}"
        )
    centred = features - features.mean(-2, keepdim=True)
    costs, total, picks = centred.square().sum(-1), torch.zeros_like(centred[..., :1, :]), []
    for _ in range(min(count, features.shape[-2])):
        picks.append((costs + 2 * (total @ centred.mT)[..., 0, :]).argmin(-1, keepdim=True))
        total += centred.take_along_dim(picks[-1][..., None], -2)
        costs.scatter_(-1, picks[-1], torch.inf)
    return torch.cat(picks, -1)
