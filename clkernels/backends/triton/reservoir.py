"""The reservoir. One launch draws the random places, and a second settles those that collide.

The second does not read the state, so its first program can advance it.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.triton import lists, philox
from clkernels.backends.triton.blocks import indices
from clkernels.backends.triton.launching import launch

_BLOCK = 128
# A row is compared with all later ones of its launch. Longer batches are inserted in parts.
_ROWS_AT_ONCE = 512
_COPIED_AT_ONCE = tl.constexpr(512)


def update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    if not (count := values[0].shape[0]):
        return
    slots = _places(state, count, stores[0].shape[0], draws=False)
    pairs = zip(stores, values, strict=True)
    words = [word for a, b in pairs for word in (a.data_ptr(), b.data_ptr(), b.nbytes // count)]
    table = lists.on_device(words, state.device)
    for begin in range(0, count, _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, count - begin)
        launch(insert_kernel, rows, table, len(stores), slots, begin, state, ROWS=_ROWS_AT_ONCE)


def draw(state: Tensor, capacity: int, count: int) -> Tensor:
    rows = state.new_empty(count)
    if count:
        partners, programs = _places(state, count, capacity, draws=True), triton.cdiv(count, _BLOCK)
        launch(unshuffle_kernel, programs, partners, count, rows, state, BLOCK=_BLOCK)
    else:
        state[1:2].add_(1)
    return rows


def _places(state: Tensor, count: int, capacity: int, *, draws: bool) -> Tensor:
    places, programs = state.new_empty(count), triton.cdiv(count, _BLOCK)
    launch(places_kernel, programs, state, count, capacity, places, DRAWS=draws, BLOCK=_BLOCK)
    return places


@triton.jit
def _below(bounds: tensor, seed: tensor, offset: tensor, PLACE: constexpr, group: tensor) -> tensor:
    """A uniform number below each bound. With 63 bits the remainder's bias cannot be measured."""
    high, low, _, _ = philox.words(seed, offset, offset * 0 + PLACE, philox.NOISE, group)
    return (high.to(tl.int64) << 31 | (low >> 1).to(tl.int64)) % tl.maximum(bounds, 1)


@triton.jit(do_not_specialize=["count", "capacity"])
def places_kernel(
    state: tensor,
    count: tensor,
    capacity: tensor,
    places: tensor,
    DRAWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """What each step of a shuffle swaps with, or each new sample's slot. −1 stands for none."""
    index = indices(tl.program_id(0), BLOCK)
    seed, offset, seen = tl.load(state), tl.load(state + 1), tl.load(state + 2)
    if DRAWS:
        held = tl.minimum(seen, capacity)
        place = tl.where(index < held, index + _below(held - index, seed, offset, 2, index), -1)
    else:
        number = seen + index
        place = tl.where(number < capacity, number, _below(number + 1, seed, offset * 0, 1, number))
        place = tl.where((place >= 0) & (place < capacity), place, -1)
    tl.store(places + index, place, mask=index < count)


@triton.jit(do_not_specialize=["columns", "begin"])
def insert_kernel(
    table: tensor, columns: tensor, slots: tensor, begin: tensor, state: tensor, ROWS: constexpr
) -> None:
    """A program copies one sample, unless a later one takes its slot."""
    row, count = tl.program_id(0), tl.num_programs(0)
    if row == 0:
        tl.atomic_add(state + 2, count.to(tl.int64))
    slot = tl.load(slots + begin + row)
    if slot >= 0:
        others = tl.arange(0, ROWS)
        later = tl.load(slots + begin + others, mask=(others > row) & (others < count), other=-1)
        if tl.max((later == slot).to(tl.int32)) == 0:
            column = columns * 0
            while column < columns:
                size = tl.load(table + 3 * column + 2)
                target = tl.load(table + 3 * column) + slot * size
                _copy(target, tl.load(table + 3 * column + 1) + (begin + row) * size, size)
                column += 1


@triton.jit
def _copy(target: tensor, source: tensor, size: tensor) -> None:
    """So many bytes between two addresses: in blocks of aligned words first, then one by one."""
    lanes, done = tl.arange(0, _COPIED_AT_ONCE), size * 0
    in_words = tl.where((target | source) & 15 == 0, size & -(4 * _COPIED_AT_ONCE), 0)
    while done < in_words:
        to = tl.multiple_of((target + done).to(tl.pointer_type(tl.int32)), 16)
        words = tl.multiple_of((source + done).to(tl.pointer_type(tl.int32)), 16)
        tl.store(to + lanes, tl.load(words + lanes))
        done += 4 * _COPIED_AT_ONCE
    while done < size:
        inside = done + lanes < size
        values = tl.load((source + done).to(tl.pointer_type(tl.uint8)) + lanes, mask=inside)
        tl.store((target + done).to(tl.pointer_type(tl.uint8)) + lanes, values, mask=inside)
        done += _COPIED_AT_ONCE


@triton.jit(do_not_specialize=["count"])
def unshuffle_kernel(
    partners: tensor, count: tensor, rows: tensor, state: tensor, BLOCK: constexpr
) -> None:
    """Follows each place back through the earlier swaps, to the row that started there."""
    if tl.program_id(0) == 0:
        tl.atomic_add(state + 1, 1)
    index = indices(tl.program_id(0), BLOCK)
    place = tl.load(partners + index, mask=index < count, other=-1)
    step = tl.minimum((tl.program_id(0) + 1).to(tl.int64) * BLOCK, count) - 1
    while step >= 0:
        swapped = (step < index) & (place >= 0) & (tl.load(partners + step) == place)
        place = tl.where(swapped, step, place)
        step -= 1
    tl.store(rows + index, place, mask=index < count)
