"""Losses over tokens, some of which are left out, on top of ops that take one row a label."""

from collections.abc import Callable

import torch
from torch import Tensor

from clkernels.ops import checks

RowLoss = Callable[[Tensor, Tensor, str], Tensor]
"""Gets features [N, d], labels [N] and a reduction."""


def over_tokens(
    loss: RowLoss, features: Tensor, labels: Tensor, ignore_index: int | None, reduction: str
) -> Tensor:
    """The loss of features [..., d] and labels [...]. A mean is over the labels that are kept."""
    if features.dim() > 2:
        checks.check_shape("labels", labels, features.shape[:-1])
        rows = features.flatten(0, -2), labels.flatten()
        losses = over_tokens(loss, *rows, ignore_index, reduction)
        return losses.view(labels.shape) if reduction == "none" else losses
    if ignore_index is None or (ignore_index < 0 and not labels.dtype.is_signed):
        return loss(features, labels, reduction)
    if ignore_index < 0 and labels.is_cpu and not torch.compiler.is_compiling():
        try:
            # On the CPU the op refuses a negative label, so a batch without one costs no more.
            return loss(features, labels, reduction)
        except ValueError:
            if not (labels == ignore_index).any():
                raise
    checks.reduction_scale(reduction, 1)
    ignored = labels == ignore_index
    losses = loss(features, labels.masked_fill(ignored, 0), "none").masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (~ignored).sum() if reduction == "mean" else losses.sum()
