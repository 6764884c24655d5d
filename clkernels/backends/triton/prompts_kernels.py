"""The kernels of `prompt_mix`, around its three plain products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import (
    indices,
    inverse_norm,
    load_part,
    load_tile,
    row_inverse_norm,
)


@triton.jit
def _rows(
    matrix: tensor, rows: tensor, wanted: tensor, columns: tensor, WIDTH: constexpr
) -> tensor:
    """Some rows of a dense matrix, with zeros for those that are not wanted."""
    inside = wanted[:, None] & (columns[None, :] < WIDTH)
    tile = tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], mask=inside, other=0.0)
    return tile.to(tl.float32)


@triton.jit(do_not_specialize=["batch", "layers", "components", "frozen"])
def cosines_kernel(
    queries: tensor,
    query_strides: tl.tuple,
    keys: tensor,
    fresh: tensor,
    attention: tensor,
    cosines: tensor,
    inverses: tensor,
    batch: tensor,
    layers: tensor,
    components: tensor,
    frozen: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    KEYS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    ATTENDS: constexpr,
) -> None:
    """A tile of queries × the keys of all layers. A key that is not frozen comes from `fresh`."""
    count = layers * components
    tiles = tl.cdiv(count, KEYS)
    rows, key_ids = (
        indices(tl.program_id(0) // tiles, ROWS),
        indices(tl.program_id(0) % tiles, KEYS),
    )
    old = (key_ids < count) & (key_ids % components < frozen)
    new = (key_ids < count) & (key_ids % components >= frozen)
    among_fresh = key_ids - (key_ids // components + 1) * frozen

    # No load feeds both a product and other arithmetic in one loop: see `etf_kernels`.
    dots = tl.zeros([ROWS, KEYS], tl.float32)
    key_squares = tl.zeros([KEYS, DEPTH], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        key = _rows(keys, key_ids, old, columns, WIDTH) + _rows(
            fresh, among_fresh, new, columns, WIDTH
        )
        key_squares += key * key
        if ATTENDS:
            key *= _rows(attention, key_ids, key_ids < count, columns, WIDTH)
        query = load_tile(queries, rows, columns, query_strides, batch, WIDTH)
        dots = tl.dot(query, tl.trans(key), dots, input_precision=PRECISION)

    squares = tl.zeros([ROWS, KEYS if ATTENDS else DEPTH], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        part = load_tile(queries, rows, columns, query_strides, batch, WIDTH)
        if ATTENDS:
            weights = _rows(attention, key_ids, key_ids < count, columns, WIDTH)
            squares = tl.dot(
                part * part, tl.trans(weights * weights), squares, input_precision=PRECISION
            )
        else:
            squares += part * part

    places = rows[:, None] * count + key_ids[None, :]
    inside = (rows[:, None] < batch) & (key_ids[None, :] < count)
    if ATTENDS:
        inverse = inverse_norm(squares)
        tl.store(inverses + places, inverse, mask=inside)
    else:
        inverse = inverse_norm(tl.sum(squares, 1))[:, None]
        if tl.program_id(0) % tiles == 0:
            tl.store(inverses + rows[:, None], inverse, mask=rows[:, None] < batch)
    dots *= inverse_norm(tl.sum(key_squares, 1))[None, :]
    tl.store(cosines + places, dots * inverse, mask=inside)


@triton.jit(do_not_specialize=["batch", "trained"])
def key_gradients_kernel(
    queries: tensor,
    query_strides: tl.tuple,
    by_cosines: tensor,
    by_strides: tl.tuple,
    cosines: tensor,
    cosine_strides: tl.tuple,
    inverses: tensor,
    inverse_strides: tl.tuple,
    attention: tensor,
    attention_strides: tl.tuple,
    fresh: tensor,
    by_keys: tensor,
    by_attention: tensor,
    batch: tensor,
    trained: tensor,
    WIDTH: constexpr,
    SAMPLES: constexpr,
    BLOCK: constexpr,
    ATTENDS: constexpr,
) -> None:
    """One program for a block of one trained key's dimensions. It sums over the whole batch."""
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    layer, component = row // trained, row % trained
    columns = indices(tl.program_id(0) % blocks, BLOCK)
    by_cosines += layer * by_strides[1] + component * by_strides[2]
    cosines += layer * cosine_strides[1] + component * cosine_strides[2]
    inverses += layer * inverse_strides[1] + component * inverse_strides[2]

    pulls = tl.zeros([SAMPLES, BLOCK], tl.float32)
    shrinks = tl.zeros([SAMPLES, BLOCK], tl.float32)
    # The gradient along the key itself is Σ_b gradient·cosine, which needs no sum over dimensions.
    along = tl.zeros([SAMPLES], tl.float32)
    start = 0
    while start < batch:
        samples = start + tl.arange(0, SAMPLES)
        gradient = load_part(by_cosines, samples, by_strides[0], samples < batch)
        weighted = gradient * load_part(cosines, samples, cosine_strides[0], samples < batch)
        inverse = load_part(inverses, samples, inverse_strides[0], samples < batch)
        query = load_tile(queries, samples, columns, query_strides, batch, WIDTH) * inverse[:, None]
        along += weighted
        pulls += gradient[:, None] * query
        if ATTENDS:
            shrinks += weighted[:, None] * query * query
        start += SAMPLES

    inside = columns < WIDTH
    key_inverse = row_inverse_norm(fresh + row * WIDTH, 1, WIDTH, BLOCK)
    unit = key_inverse * load_part(fresh + row * WIDTH, columns, 1, inside)
    by_unit = tl.sum(pulls, 0)
    if ATTENDS:
        attention += layer * attention_strides[0] + component * attention_strides[1]
        weights = load_part(attention, columns, attention_strides[2], inside)
        total = by_unit * unit - tl.sum(shrinks, 0) * weights
        tl.store(by_attention + row * WIDTH + columns, total, mask=inside)
        by_unit *= weights
    across = by_unit - tl.sum(along) * unit
    tl.store(by_keys + row * WIDTH + columns, key_inverse * across, mask=inside)
