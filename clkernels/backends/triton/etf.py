"""Launching the ETF kernels."""

import torch
import triton
from torch import Tensor

from clkernels.backends.triton import etf_kernels as kernels
from clkernels.backends.triton.launching import (
    launch,
    passed,
    precision,
    row_constants,
    strided,
    tile_for,
)


def loss(
    features: Tensor,
    vertices: Tensor,
    labels: Tensor,
    teacher: Tensor | None,
    weights: tuple[Tensor, Tensor],
    scale: float | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    rows, width = features.shape
    losses = features.new_empty(rows, dtype=torch.float32)
    gradient = features.new_empty((rows if with_gradient else 0, width), dtype=torch.float32)
    on_device = [weight.device == features.device for weight in weights]
    launch(
        kernels.loss_kernel,
        rows,
        *strided(features, vertices, features if teacher is None else teacher),
        labels,
        labels.stride(0),
        len(vertices),
        *(passed(weight, features.device) for weight in weights),
        1.0 if scale is None else scale,
        losses,
        gradient if with_gradient else losses,
        DISTILLS=teacher is not None,
        WITH_GRADIENT=with_gradient,
        ALIGN_ON_DEVICE=on_device[0],
        DISTILL_ON_DEVICE=on_device[1],
        **row_constants(width),
    )
    # A second launch, because atomic adds would change the sum from run to run.
    return losses if scale is None else losses.sum(), gradient


def _scores(
    features: Tensor, vertices: Tensor, mask: Tensor | None, scores: Tensor, winners: Tensor | None
) -> None:
    tile, (rows, width), classes = tile_for(features), features.shape, len(vertices)
    allowed = features if mask is None else mask.view(torch.uint8).expand(rows, classes)
    launch(
        kernels.scores_kernel,
        triton.cdiv(rows, tile.rows) * triton.cdiv(classes, tile.columns),
        *strided(features, vertices, allowed),
        rows,
        classes,
        scores,
        scores if winners is None else winners,
        WIDTH=width,
        ROWS=tile.rows,
        CLASSES=tile.columns,
        DEPTH=tile.depth,
        PRECISION=precision(features, vertices),
        COSINES=winners is None,
        MASKED=mask is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    rows, tiles = len(features), triton.cdiv(len(vertices), tile_for(features).columns)
    best = features.new_empty(rows * tiles, dtype=torch.float32)
    candidates = torch.empty_like(best, dtype=torch.int64)
    _scores(features, vertices, mask, best, candidates)
    if tiles == 1:
        return candidates
    winners = candidates.new_empty(rows)
    programs = triton.cdiv(rows, 128)
    launch(kernels.best_tile_kernel, programs, best, candidates, rows, tiles, winners, ROWS=128)
    return winners


def logits(features: Tensor, vertices: Tensor) -> Tensor:
    cosines = features.new_empty(len(features), len(vertices), dtype=torch.float32)
    _scores(features, vertices, None, cosines, None)
    return cosines


def logits_backward(grad: Tensor, features: Tensor, vertices: Tensor) -> Tensor:
    gradient = torch.mm(grad, vertices.float(), out=grad.new_empty(features.shape))
    kernel, row = kernels.normalize_backward_kernel, row_constants(features.shape[1])
    launch(kernel, len(features), *strided(features), gradient, **row)
    return gradient
