"""`accumulate_squares_`: a program sums its own columns down the rows, so there are no atomics."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.triton import lists
from clkernels.backends.triton.launching import launch

# A program already loops over the rows, so it takes few columns and small layers fill the GPU.
TILE = lists.Tile(chunk=1024, block=1024, warps=4)
_ROWS_AT_ONCE = tl.constexpr(4)


def accumulate_squares_(totals: list[Tensor], values: list[Tensor]) -> None:
    for group in lists.groups([totals, values], TILE):
        arguments = group.table, group.tensors, len(values[0]), group.dtypes[1]
        launch(squares_kernel, group.chunks, *arguments, **TILE.constants())


@triton.jit(do_not_specialize=["tensors", "height"])
def squares_kernel(
    table: tensor,
    tensors: tensor,
    height: tensor,
    VALUE: constexpr,
    CHUNK: constexpr,
    BLOCK: constexpr,
) -> None:
    row, start, middle, end = lists.find_chunk(table, tensors, 2, CHUNK, BLOCK)
    totals, values = lists.operand(row, 0, tl.float32), lists.operand(row, 1, VALUE)
    size = tl.load(row + lists.SIZE)
    # The later rows of the values are aligned only if each fills whole 16 bytes.
    middle = tl.where(size * VALUE.primitive_bitwidth & 127 == 0, middle, start)
    for RAGGED in tl.static_range(2):
        while start < (end if RAGGED else middle):
            sums, done = tl.zeros([BLOCK], tl.float32), height * 0
            while done + _ROWS_AT_ONCE <= height:  # so that several loads are in flight
                for ahead in tl.static_range(_ROWS_AT_ONCE):
                    x = lists.load(values + (done + ahead) * size, start, end, RAGGED, BLOCK)
                    sums += x * x
                done += _ROWS_AT_ONCE
            while done < height:
                last = lists.load(values + done * size, start, end, RAGGED, BLOCK)
                sums += last * last
                done += 1
            sums += lists.load(totals, start, end, RAGGED, BLOCK)
            lists.store(totals, sums, start, end, RAGGED)
            start += BLOCK
