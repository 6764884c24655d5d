"""One product, then one fused pass. The `out=` form of `torch.mm` is never autocast."""

from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address, matrix, with_dense_rows
from clkernels.backends.reference.ova import differences

_PANEL = 16  # `kPanel` of csrc/cpu/kernels.h, and the most that a kernel reads past the end
# The kernel's own product needs rows to repay laying the weights out, and those in its cache.
_FEWEST_OWN_ROWS, _MOST_OWN_WEIGHTS = 256, 200_000


def _products(features: Tensor, weight: Tensor) -> Tensor:
    rows, classes = features.shape[0], weight.shape[0]
    room = features.new_empty(rows * classes + _PANEL).resize_(rows, classes)
    return torch.mm(features, differences(weight).T, out=room)


def _panels(features: Tensor, weight: Tensor) -> Tensor | None:
    """None where BLAS is the quicker, as it always is without wide vectors."""
    small = len(weight) * weight.shape[2] <= _MOST_OWN_WEIGHTS
    if not small or len(features) < _FEWEST_OWN_ROWS or modules.load("cpu").is_portable():
        return None
    weight, (classes, _, width) = weight.float().contiguous(), weight.shape
    panels = features.new_empty(-(-classes // _PANEL), width, _PANEL)
    modules.load("cpu").difference_panels(
        address(weight), classes, width, address(panels), torch.get_num_threads()
    )
    return panels


def _rows(
    features: Tensor, products: Tensor | None, columns: int, temperature: Tensor
) -> tuple[Any, ...]:
    """`OvaRows` of csrc/cpu/kernels.h, with the number of rows."""
    return matrix(features), *features.shape, address(products), columns, float(temperature)


def _route(
    features: Tensor,
    weight: Tensor,
    task_sizes: list[int],
    temperature: Tensor,
    logits: Tensor | None = None,
    winners: Tensor | None = None,
) -> Tensor:
    features = with_dense_rows(features.float())
    panels = _panels(features, weight)
    products = _products(features, weight) if panels is None else None
    columns = len(weight) if panels is None else _PANEL * len(panels)
    scores = features.new_empty(len(features), len(task_sizes))
    modules.load("cpu").ova_scores(
        *_rows(features, products, columns, temperature),
        task_sizes,
        address(scores),
        matrix(logits),
        address(winners),
        address(panels),
        torch.get_num_threads(),
    )
    return scores


scores = _route


def predict(
    features: Tensor, weight: Tensor, logits: Tensor, task_sizes: list[int], temperature: Tensor
) -> Tensor:
    winners = features.new_empty(len(features), dtype=torch.int64)
    _route(features, weight, task_sizes, temperature, with_dense_rows(logits.float()), winners)
    return winners


def loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: Tensor,
    positive: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    features, labels = with_dense_rows(features.float()), labels.long().contiguous()
    slopes, along = _products(features, weight), features.new_empty(len(features), 1)
    losses = features.new_empty((len(features),) if scale is None else ())
    modules.load("cpu").ova_loss(
        *_rows(features, slopes, len(weight), temperature),
        address(labels),
        float(positive),
        1.0 if scale is None else scale,
        scale is not None,
        address(losses),
        address(along),
        torch.get_num_threads(),
    )
    return losses, slopes, along
