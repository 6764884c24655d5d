"""All of a model's weights as one vector."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def flat(params: Iterable[Tensor]) -> Tensor:
    """The parameters, one after another."""
    return torch.cat([param.flatten() for param in params])


def regrown(values: Tensor, sizes: Sequence[int], params: Iterable[Tensor]) -> Tensor:
    """Pads a vector for parameters of those sizes with zeros for the rows they have gained."""
    pairs = zip(values.detach().split(list(sizes)), params, strict=True)
    return torch.cat([F.pad(part, (0, param.numel() - len(part))) for part, param in pairs])
