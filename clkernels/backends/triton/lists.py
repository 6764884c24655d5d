"""How a kernel covers a list of tensors in a few launches.

The list is described by a table on the device, with a row for each tensor. The tensors are cut into
chunks, and each program finds its chunk in the table. The table's words reach the device as the
arguments of a small kernel. So nothing is copied from the host, and a CUDA graph captures them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import narrowed, widened
from clkernels.backends.triton.launching import launch

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# A row holds these three numbers, and then the address of each operand.
FIRST_CHUNK, SIZE, PLACE, ADDRESSES = map(tl.constexpr, range(4))
# The words of one launch. The larger count fits the 4 kB of arguments that every GPU takes, and
# holds the table of ResNet-18's ascent.
_WORDS_AT_ONCE = 32, 480
# Triton compiles a kernel again for an integer that is 1, a multiple of 16, or of another width.
# With these two bits set, every word is of one kind.
_MARKS = tl.constexpr(1 << 62 | 1)


class Tile(NamedTuple):
    """The work of one program."""

    chunk: int
    """Its elements, a multiple of `block`."""
    block: int
    """The elements that it takes at a time."""
    warps: int

    def constants(self) -> dict[str, int]:
        return {"CHUNK": self.chunk, "BLOCK": self.block, "num_warps": self.warps}


class Group(NamedTuple):
    """The tensors of a list that one launch covers, because their operands' dtypes agree."""

    table: Tensor
    tensors: int
    chunks: int
    dtypes: tuple[tl.dtype, ...]


def groups(operands: Sequence[Sequence[Tensor]], tile: Tile) -> Iterator[Group]:
    """Each operand is a list of dense tensors. The sizes are those of the first operand."""
    words: dict[tuple[torch.dtype, ...], list[int]] = {}
    chunks: dict[tuple[torch.dtype, ...], int] = {}
    for place, tensors in enumerate(zip(*operands, strict=True)):
        if size := tensors[0].numel():
            dtypes = tuple([operand.dtype for operand in tensors])
            first = chunks.get(dtypes, 0)
            words.setdefault(dtypes, []).extend(
                (first, size, place, *map(Tensor.data_ptr, tensors))
            )
            chunks[dtypes] = first - (-size // tile.chunk)
    for dtypes, rows in words.items():
        count = len(rows) // (ADDRESSES.value + len(operands))
        table = on_device(rows, operands[0][0].device)
        yield Group(table, count, chunks[dtypes], tuple([DTYPES[dtype] for dtype in dtypes]))


def partial_sums(
    launches: list[Group], like: Tensor, dtype: torch.dtype, *shape: int
) -> tuple[Tensor, Sequence[Tensor]]:
    """A place for each program's sum, and each launch's part of those places.

    Adding them up in torch gives the same bits in each run, which atomics would not.
    """
    counts = [group.chunks for group in launches]
    partials = like.new_empty(sum(counts), *shape, dtype=dtype)
    return partials, partials.split(counts)


def on_device(words: list[int], device: torch.device) -> Tensor:
    """Numbers from 0 to 2^61 as an int64 tensor, which may be longer than the list."""
    step = _WORDS_AT_ONCE[len(words) > _WORDS_AT_ONCE[0]]
    marks = _MARKS.value
    marked = [word << 1 | marks for word in words] + [marks] * (-len(words) % step)
    table = torch.empty(len(marked), dtype=torch.int64, device=device)
    for start in range(0, len(marked), step):
        part = table[start:] if start else table
        launch(table_kernel, 1, part, tuple(marked[start : start + step]), COUNT=step, num_warps=1)
    return table


@triton.jit
def table_kernel(table: tensor, words: tl.tuple, COUNT: constexpr) -> None:
    for index in tl.static_range(COUNT):
        word = tl.cast(words[index], tl.int64)
        tl.store(table + index, (word ^ _MARKS) >> 1)


@triton.jit
def find_row(table: tensor, rows: tensor, wanted: tensor, WIDTH: constexpr) -> tensor:
    """The last row whose first word is at most `wanted`, by bisection."""
    low, high = rows * 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH) <= wanted
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return table + low * WIDTH


@triton.jit
def find_chunk(
    table: tensor, tensors: tensor, OPERANDS: constexpr, CHUNK: constexpr, BLOCK: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's row of the table, and the `start`, `middle` and `end` of its elements.

    Up to `middle` they lie in whole, aligned blocks, which move 16 bytes at a time. The rest is
    ragged, and is read element by element under a mask.
    """
    row = find_row(table, tensors, tl.program_id(0), ADDRESSES + OPERANDS)
    start = (tl.program_id(0) - tl.load(row + FIRST_CHUNK)) * CHUNK
    end = tl.minimum(start + CHUNK, tl.load(row + SIZE))
    bits = tl.load(row + ADDRESSES)
    for index in tl.static_range(1, OPERANDS):
        bits |= tl.load(row + ADDRESSES + index)
    return row, start, tl.where(bits & 15 == 0, end & -BLOCK, start), end


@triton.jit
def operand(row: tensor, INDEX: constexpr, DTYPE: constexpr) -> tensor:
    """The address of one of a row's tensors."""
    return tl.load(row + ADDRESSES + INDEX).to(tl.pointer_type(DTYPE))


@triton.jit
def load_raw(
    values: tensor, start: tensor, end: tensor, RAGGED: constexpr, BLOCK: constexpr
) -> tensor:
    """One block as it is stored, with zeros past the end."""
    lanes = tl.arange(0, BLOCK)
    if RAGGED:
        block = tl.load(values + start + lanes, mask=lanes < (end - start).to(tl.int32), other=0.0)
    else:
        block = tl.load(tl.multiple_of(values + start, 16) + lanes)
    return block


@triton.jit
def load(values: tensor, start: tensor, end: tensor, RAGGED: constexpr, BLOCK: constexpr) -> tensor:
    """One block in fp32, with zeros past the end."""
    return widened(load_raw(values, start, end, RAGGED, BLOCK))


@triton.jit
def store(values: tensor, block: tensor, start: tensor, end: tensor, RAGGED: constexpr) -> None:
    """Writes one block, rounded to the nearest value of the tensor's dtype."""
    lanes, rounded = tl.arange(0, block.shape[0]), narrowed(block, values.dtype.element_ty)
    if RAGGED:
        tl.store(values + start + lanes, rounded, mask=lanes < (end - start).to(tl.int32))
    else:
        tl.store(tl.multiple_of(values + start, 16) + lanes, rounded)
