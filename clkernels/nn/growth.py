"""Adding classes to a linear head."""

import torch
from torch import nn

from clkernels.optim.growth import grow_rows


def grow_linear(
    layer: nn.Linear, out_features: int, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Widens the layer in place, with new rows of zeros. Call it between steps.

    The parameters stay the same objects, so optimizers and schedulers go on working. Old rows keep
    their momentum in `optimizer`, and their curvature in `Refresh`.

    L-BFGS drops its history.
    """
    if out_features < layer.out_features:
        raise ValueError(f"a layer of {layer.out_features} outputs cannot grow to {out_features}")
    if not isinstance(layer.weight, nn.Parameter):
        raise ValueError("a layer whose weight is computed, as under weight_norm, cannot grow")
    for param in layer.parameters():
        grow_rows(param, out_features, optimizer)
    layer.out_features = out_features
