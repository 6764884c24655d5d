"""Launching the ETF kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from clkernels.backends.triton import etf_kernels as kernels


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Chosen to spill no registers on sm_80 and sm_90; bench/sweep_tiles.py times the alternatives.
TILES = {
    "small": Tile(16, 32, 32, 4, 2),  # so that a training batch still makes several programs
    "large": Tile(64, 64, 32, 4, 3),
}
_MOST_ROWS_OF_SMALL = 256
OPTIONS = {"enable_fp_fusion": True}  # no longer the default from Triton 3.10 on


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument, and its current stream."""
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, **OPTIONS)


def _strided(*matrices: Tensor) -> list[Any]:
    return [item for matrix in matrices for item in (matrix, matrix.stride())]


def _tile(features: Tensor) -> Tile:
    return TILES["small" if len(features) <= _MOST_ROWS_OF_SMALL else "large"]


def _row_constants(width: int) -> dict[str, int]:
    """For a kernel with one program a row: two 16-byte loads a thread."""
    block = min(triton.next_power_of_2(width), 1024)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, block // 256)}


def _precision(left: Tensor, right: Tensor) -> str:
    """TF32 holds 16-bit values exactly. Three TF32 products come close to one in fp32."""
    exact = left.element_size() == right.element_size() == 2
    return "tf32" if exact or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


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
        *_strided(features, vertices, features if teacher is None else teacher),
        labels,
        labels.stride(0),
        len(vertices),
        *(w if there else float(w) for w, there in zip(weights, on_device, strict=True)),
        1.0 if scale is None else scale,
        losses,
        gradient if with_gradient else losses,
        DISTILLS=teacher is not None,
        WITH_GRADIENT=with_gradient,
        ALIGN_ON_DEVICE=on_device[0],
        DISTILL_ON_DEVICE=on_device[1],
        **_row_constants(width),
    )
    # A second launch, because atomic adds would change the sum from run to run.
    return losses if scale is None else losses.sum(), gradient


def _scores(
    features: Tensor, vertices: Tensor, mask: Tensor | None, scores: Tensor, winners: Tensor | None
) -> None:
    tile, (rows, width), classes = _tile(features), features.shape, len(vertices)
    allowed = features if mask is None else mask.view(torch.uint8).expand(rows, classes)
    launch(
        kernels.scores_kernel,
        triton.cdiv(rows, tile.rows) * triton.cdiv(classes, tile.columns),
        *_strided(features, vertices, allowed),
        rows,
        classes,
        scores,
        scores if winners is None else winners,
        WIDTH=width,
        ROWS=tile.rows,
        CLASSES=tile.columns,
        DEPTH=tile.depth,
        PRECISION=_precision(features, vertices),
        COSINES=winners is None,
        MASKED=mask is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    rows, tiles = len(features), triton.cdiv(len(vertices), _tile(features).columns)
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
    kernel, row = kernels.normalize_backward_kernel, _row_constants(features.shape[1])
    launch(kernel, len(features), *_strided(features), gradient, **row)
    return gradient
