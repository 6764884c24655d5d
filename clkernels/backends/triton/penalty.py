"""The quadratic penalty and its gradient in one pass. Each program leaves its own partial sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.triton import lists
from clkernels.backends.triton.blocks import scalar
from clkernels.backends.triton.launching import launch, passed

# Eight blocks share one sum across the program's threads. Not yet tuned.
TILE = lists.Tile(chunk=8192, block=1024, warps=4)


def penalize(operands: list[list[Tensor]], weight: Tensor, adds: bool) -> Tensor:
    like, writes = operands[0][0], bool(operands[3])
    groups = list(lists.groups(operands if writes else operands[:3], TILE))
    partials, parts = lists.partial_sums(groups, like, torch.float32)
    for group, part in zip(groups, parts, strict=True):
        launch(
            penalty_kernel,
            group.chunks,
            group.table,
            group.tensors,
            passed(weight, like.device),
            part,
            *group.dtypes[:3],
            GRAD=group.dtypes[-1],
            WEIGHT_ON_DEVICE=weight.device == like.device,
            WRITES=writes,
            ADDS=adds,
            **TILE.constants(),
        )
    return partials.sum()


@triton.jit(do_not_specialize=["tensors"])
def penalty_kernel(
    table: tensor,
    tensors: tensor,
    weight: tensor,
    partials: tensor,
    PARAM: constexpr,
    ANCHOR: constexpr,
    FISHER: constexpr,
    GRAD: constexpr,
    WEIGHT_ON_DEVICE: constexpr,
    WRITES: constexpr,
    ADDS: constexpr,
    CHUNK: constexpr,
    BLOCK: constexpr,
) -> None:
    row, start, middle, end = lists.find_chunk(table, tensors, 4 if WRITES else 3, CHUNK, BLOCK)
    params, anchors = lists.operand(row, 0, PARAM), lists.operand(row, 1, ANCHOR)
    fishers, grads = lists.operand(row, 2, FISHER), lists.operand(row, 3 if WRITES else 2, GRAD)
    scale, sums = scalar(weight, WEIGHT_ON_DEVICE), tl.zeros([BLOCK], tl.float32)
    for RAGGED in tl.static_range(2):
        while start < (end if RAGGED else middle):
            moved = lists.load(params, start, end, RAGGED, BLOCK)
            moved -= lists.load(anchors, start, end, RAGGED, BLOCK)
            pull = lists.load(fishers, start, end, RAGGED, BLOCK) * moved
            sums += pull * moved
            if WRITES:
                gradient = 2.0 * scale * pull
                if ADDS:
                    gradient += lists.load(grads, start, end, RAGGED, BLOCK)
                lists.store(grads, gradient, start, end, RAGGED)
            start += BLOCK
    tl.store(partials + tl.program_id(0), scale * tl.sum(sums))
