"""A matrix product that converts its operands as it loads them, with a subtraction on each side."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import indices, load_tile
from clkernels.backends.triton.launching import launch, precision, strided, tile_for

# The loop's bound is a constant, so that it is pipelined. Rounded up to this, a basis that grows
# with each task seldom needs a new kernel.
_DEPTH_QUANTUM = 128


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    less: Tensor | None = None,
    base: Tensor | None = None,
) -> Tensor:
    """Fills the dense `out` with left @ (right − less)ᵀ, or with `base` minus that."""
    tile, (rows, depth), columns = tile_for(left), left.shape, len(right)
    launch(
        product_kernel,
        triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),
        *strided(left, right, right if less is None else less, left if base is None else base),
        out,
        rows,
        columns,
        depth,
        MOST_DEPTH=triton.cdiv(depth, _DEPTH_QUANTUM) * _DEPTH_QUANTUM,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        PRECISION=precision(left, right) if less is None else precision(),
        DIFFERENCE=less is not None,
        FROM_BASE=base is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=168,  # left to itself, ptxas spills a few bytes to stay within 96 or 128
    )
    return out


@triton.jit(do_not_specialize=["height"])
def product_kernel(
    left: tensor,
    left_strides: tl.tuple,
    right: tensor,
    right_strides: tl.tuple,
    less: tensor,
    less_strides: tl.tuple,
    base: tensor,
    base_strides: tl.tuple,
    out: tensor,
    height: tensor,
    width: tensor,
    depth: tensor,
    MOST_DEPTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    DIFFERENCE: constexpr,
    FROM_BASE: constexpr,
) -> None:
    tiles = tl.cdiv(width, COLUMNS)
    rows = indices(tl.program_id(0) // tiles, ROWS)
    columns = indices(tl.program_id(0) % tiles, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, MOST_DEPTH, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x = load_tile(left, rows, inner, left_strides, height, depth)
        y = load_tile(right, columns, inner, right_strides, width, depth)
        if DIFFERENCE:
            y -= load_tile(less, columns, inner, less_strides, width, depth)
        total = tl.dot(x, tl.trans(y), total, input_precision=PRECISION)
    if FROM_BASE:
        total = load_tile(base, rows, columns, base_strides, height, width) - total
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(out + rows[:, None] * width + columns[None, :], total, mask=inside)
