"""Dot products and the scaled add over lists. Each program leaves its own partial sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends import list_steps
from clkernels.backends.triton import lists
from clkernels.backends.triton.blocks import scalar, widened
from clkernels.backends.triton.launching import launch, passed

# Not yet tuned. The Gram kernel's blocks are small, because it holds 16 float64 sums for each lane.
TILE = lists.Tile(chunk=16384, block=1024, warps=4)
GRAM_TILE = lists.Tile(chunk=16384, block=256, warps=4)
ADD_TILE = lists.Tile(chunk=4096, block=1024, warps=4)

Lists = list[list[Tensor]]


def dot(xs: list[Tensor], ys: list[Tensor]) -> Tensor:
    return _dots([xs], [ys])[0, 0]


def gram(rows: Lists) -> Tensor:
    # A side is loaded as one tile, so it needs one dtype. Mixed ones are rare enough to be copied.
    if any(len({tensor.dtype for tensor in column}) > 1 for column in zip(*rows, strict=True)):
        rows = [[tensor.float() for tensor in row] for row in rows]
    return list_steps.gram_by_tiles(rows, _dots)


def _dots(left: Lists, right: Lists) -> Tensor:
    """The dot product of each left list with each right one."""
    side = triton.next_power_of_2(max(len(left), len(right)))
    tile = GRAM_TILE if side > 2 else TILE._replace(block=TILE.block // side)
    operands = [some[min(n, len(some) - 1)] for some in (left, right) for n in range(side)]
    groups = list(lists.groups(operands, tile))
    partials, parts = lists.partial_sums(groups, left[0][0], torch.float64, side, side)
    for group, part in zip(groups, parts, strict=True):
        arguments = group.table, group.tensors, part, group.dtypes[0], group.dtypes[-1], side
        launch(dots_kernel, group.chunks, *arguments, **tile.constants())
    return partials.sum(0)[: len(left), : len(right)]


def add_(sums: list[Tensor], addends: list[Tensor], alpha: Tensor) -> None:
    device = sums[0].device
    for group in lists.groups([sums, addends], ADD_TILE):
        arguments = group.table, group.tensors, passed(alpha, device), *group.dtypes
        launch(add_kernel, group.chunks, *arguments, alpha.device == device, **ADD_TILE.constants())


@triton.jit(do_not_specialize=["tensors"])
def dots_kernel(
    table: tensor,
    tensors: tensor,
    partials: tensor,
    LEFT: constexpr,
    RIGHT: constexpr,
    SIDE: constexpr,
    CHUNK: constexpr,
    BLOCK: constexpr,
) -> None:
    row, start, middle, end = lists.find_chunk(table, tensors, 2 * SIDE, CHUNK, BLOCK)
    side = tl.arange(0, SIDE)
    lefts = tl.load(row + lists.ADDRESSES + side[:, None, None]).to(tl.pointer_type(LEFT))
    rights = tl.load(row + lists.ADDRESSES + SIDE + side[None, :, None]).to(tl.pointer_type(RIGHT))
    sums = tl.zeros([SIDE, SIDE, BLOCK], tl.float64)
    for RAGGED in tl.static_range(2):
        while start < (end if RAGGED else middle):
            x = _load_side(lefts, start, end, RAGGED, BLOCK)
            sums += x * _load_side(rights, start, end, RAGGED, BLOCK)
            start += BLOCK
    pairs = tl.program_id(0).to(tl.int64) * SIDE * SIDE + side[:, None] * SIDE + side[None, :]
    tl.store(partials + pairs, tl.sum(sums, 2))


@triton.jit
def _load_side(
    addresses: tensor, start: tensor, end: tensor, RAGGED: constexpr, BLOCK: constexpr
) -> tensor:
    """As `lists.load`, for several tensors at once and in float64."""
    lanes = tl.arange(0, BLOCK)[None, None, :]
    if RAGGED:
        block = tl.load(addresses + start + lanes, mask=lanes < (end - start), other=0.0)
    else:
        block = tl.load(tl.multiple_of(addresses + start + lanes, [16, 16, 16]))
    return widened(block).to(tl.float64)


@triton.jit(do_not_specialize=["tensors"])
def add_kernel(
    table: tensor,
    tensors: tensor,
    alpha: tensor,
    SUM: constexpr,
    ADDEND: constexpr,
    ALPHA_ON_DEVICE: constexpr,
    CHUNK: constexpr,
    BLOCK: constexpr,
) -> None:
    row, start, middle, end = lists.find_chunk(table, tensors, 2, CHUNK, BLOCK)
    sums, addends = lists.operand(row, 0, SUM), lists.operand(row, 1, ADDEND)
    scale = scalar(alpha, ALPHA_ON_DEVICE)
    for RAGGED in tl.static_range(2):
        while start < (end if RAGGED else middle):
            total = lists.load(sums, start, end, RAGGED, BLOCK)
            total += scale * lists.load(addends, start, end, RAGGED, BLOCK)
            lists.store(sums, total, start, end, RAGGED)
            start += BLOCK
