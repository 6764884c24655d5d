"""Matrix products between fused row kernels."""

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.product import product
from clkernels.backends.native.table import matrix, with_dense_rows

# The most scores held at a time: 32 MB, and enough rows for the product to run at full speed.
_MOST_SCORES = 1 << 23


def loss(
    features: Tensor,
    vertices: Tensor,
    labels: Tensor,
    teacher: Tensor | None,
    weights: tuple[Tensor, Tensor],
    scale: float | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    features, vertices = with_dense_rows(features), with_dense_rows(vertices)
    teacher = None if teacher is None else with_dense_rows(teacher)
    if labels.dtype is not torch.int64 or not labels.is_contiguous():
        labels = labels.long().contiguous()
    rows, width = features.shape
    losses = features.new_empty((rows,) if scale is None else (), dtype=torch.float32)
    gradient = features.new_empty((rows if with_gradient else 0, width), dtype=torch.float32)
    modules.load("cpu").etf_loss(
        matrix(features),
        matrix(vertices),
        matrix(teacher),
        labels.data_ptr(),
        rows,
        width,
        *map(Tensor.item, weights),
        1.0 if scale is None else scale,
        scale is not None,
        losses.data_ptr(),
        gradient.data_ptr() if with_gradient else 0,
        torch.get_num_threads(),
    )
    return losses, gradient


def classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    rows, classes = len(features), len(vertices)
    winners = features.new_empty(rows, dtype=torch.int64)
    height = min(rows, _MOST_SCORES // classes + 1)
    workspace = features.new_empty(height, classes, dtype=torch.float32)
    columns = vertices.float().T
    mask = None if mask is None else with_dense_rows(mask).expand(rows, classes)
    for top in range(0, rows, height):
        block = features[top : top + height].float()
        modules.load("cpu").best_allowed(
            product(block, columns, workspace[: len(block)]).data_ptr(),
            len(block),
            classes,
            *((0, 0) if mask is None else (mask[top].data_ptr(), mask.stride(0))),
            winners[top:].data_ptr(),
            torch.get_num_threads(),
        )
    return winners


def logits(features: Tensor, vertices: Tensor) -> Tensor:
    features = with_dense_rows(features.float())
    return _product_then("divide_by_norm", features, vertices.T, features)


def logits_backward(grad: Tensor, features: Tensor, vertices: Tensor) -> Tensor:
    return _product_then("normalize_backward", grad, vertices, with_dense_rows(features.float()))


def _product_then(kernel: str, left: Tensor, right: Tensor, features: Tensor) -> Tensor:
    out = product(left.float(), right.float())
    getattr(modules.load("cpu"), kernel)(
        matrix(features), *features.shape, out.data_ptr(), out.shape[1], torch.get_num_threads()
    )
    return out
