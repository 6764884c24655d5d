"""One product, then one fused pass."""

from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.product import product
from clkernels.backends.native.table import address, matrix, with_dense_rows
from clkernels.backends.reference.ova import differences

_SPARE = 16  # the most that a kernel reads past the end of the products


def _products(features: Tensor, weight: Tensor) -> Tensor:
    rows, classes = features.shape[0], weight.shape[0]
    room = features.new_empty(rows * classes + _SPARE).resize_(rows, classes)
    return product(features, differences(weight).T, room)


def _rows(features: Tensor, products: Tensor, temperature: Tensor) -> tuple[Any, ...]:
    """`OvaRows` of csrc/cpu/kernels.h, with the number of rows."""
    return (
        matrix(features),
        *features.shape,
        address(products),
        products.shape[1],
        float(temperature),
    )


def _route(
    features: Tensor,
    weight: Tensor,
    task_sizes: list[int],
    temperature: Tensor,
    logits: Tensor | None = None,
    winners: Tensor | None = None,
) -> Tensor:
    features = with_dense_rows(features.float())
    products = _products(features, weight)
    scores = features.new_empty(len(features), len(task_sizes))
    modules.load("cpu").ova_scores(
        *_rows(features, products, temperature),
        task_sizes,
        address(scores),
        matrix(logits),
        address(winners),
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
        *_rows(features, slopes, temperature),
        address(labels),
        float(positive),
        1.0 if scale is None else scale,
        scale is not None,
        address(losses),
        address(along),
        torch.get_num_threads(),
    )
    return losses, slopes, along
