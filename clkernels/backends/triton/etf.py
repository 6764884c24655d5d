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
from clkernels.backends.triton.product import product

# `classify` stores up to so many scores (64 MB). Beyond that, a kernel of ours keeps only each
# tile's best.
MOST_SCORES = 1 << 24
# The scores that a program takes at a time.
_CLASSES = 256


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


def classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    rows, classes = len(features), len(vertices)
    allowed = None if mask is None else mask.view(torch.uint8).expand(rows, classes)
    if rows * classes <= MOST_SCORES:
        return _winners(product(features, vertices.T), allowed, None)
    tile = tile_for(features)
    tiles = triton.cdiv(classes, tile.columns)
    best = features.new_empty(rows, tiles, dtype=torch.float32)
    candidates = torch.empty_like(best, dtype=torch.int64)
    launch(
        kernels.best_of_tiles_kernel,
        triton.cdiv(rows, tile.rows) * tiles,
        *strided(features, vertices, features if allowed is None else allowed),
        rows,
        classes,
        best,
        candidates,
        WIDTH=features.shape[1],
        ROWS=tile.rows,
        CLASSES=tile.columns,
        DEPTH=tile.depth,
        PRECISION=precision(features, vertices),
        MASKED=allowed is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return _winners(best, None, candidates)


def _winners(scores: Tensor, allowed: Tensor | None, candidates: Tensor | None) -> Tensor:
    winners = scores.new_empty(len(scores), dtype=torch.int64)
    launch(
        kernels.winner_kernel,
        len(scores),
        scores,
        scores.shape[1],
        scores if allowed is None else allowed,
        *(scores if allowed is None else allowed).stride(),
        winners if candidates is None else candidates,
        winners,
        CLASSES=_CLASSES,
        MASKED=allowed is not None,
        OF_TILES=candidates is not None,
    )
    return winners


def logits(features: Tensor, vertices: Tensor) -> Tensor:
    cosines, row = product(features, vertices.T), row_constants(features.shape[1])
    arguments = *strided(features), cosines, len(vertices)
    launch(kernels.cosines_kernel, len(features), *arguments, CLASSES=_CLASSES, **row)
    return cosines


def logits_backward(grad: Tensor, features: Tensor, vertices: Tensor) -> Tensor:
    gradient = product(grad, vertices)
    kernel, row = kernels.normalize_backward_kernel, row_constants(features.shape[1])
    launch(kernel, len(features), *strided(features), gradient, **row)
    return gradient
