"""The kernels of `prompt_mix`, around its plain products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import (
    indices,
    inverse_norm,
    load_part,
    load_tile,
    row_inverse_norm,
    widened,
)


@triton.jit(do_not_specialize=["batch", "components", "frozen"])
def operands_kernel(
    queries: tensor,
    query_strides: tl.tuple,
    keys: tensor,
    fresh: tensor,
    attention: tensor,
    operands: tensor,
    inverses: tensor,
    batch: tensor,
    components: tensor,
    frozen: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    ATTENDS: constexpr,
) -> None:
    """One program a row of `operands`, which holds the queries and then the keys of all layers.

    Without attention they are unit vectors. With it they are q and A ⊙ k/‖k‖, and a second matrix
    holds q² and A². A key that is not frozen comes from `fresh`.
    """
    row = tl.program_id(0).to(tl.int64)
    targets = operands + row * WIDTH
    squares = targets + tl.num_programs(0).to(tl.int64) * WIDTH
    if row < batch:
        query = queries + row * query_strides[0]
        if not ATTENDS:
            inverse = row_inverse_norm(query, query_strides[1], WIDTH, BLOCK)
            tl.store(inverses + row, inverse)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            part = load_part(query, columns, query_strides[1], columns < WIDTH)
            if ATTENDS:
                tl.store(squares + columns, part * part, mask=columns < WIDTH)
            else:
                part *= inverse
            tl.store(targets + columns, part, mask=columns < WIDTH)
    else:
        key = row - batch
        if key % components < frozen:
            _store_key(
                keys + key * WIDTH, attention + key * WIDTH, targets, squares, WIDTH, BLOCK, ATTENDS
            )
        else:
            source = fresh + (key - (key // components + 1) * frozen) * WIDTH
            _store_key(source, attention + key * WIDTH, targets, squares, WIDTH, BLOCK, ATTENDS)


@triton.jit
def _store_key(
    key: tensor,
    attention: tensor,
    targets: tensor,
    squares: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    ATTENDS: constexpr,
) -> None:
    inverse = row_inverse_norm(key, 1, WIDTH, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        unit = inverse * load_part(key, columns, 1, columns < WIDTH)
        if ATTENDS:
            weights = load_part(attention, columns, 1, columns < WIDTH)
            tl.store(squares + columns, weights * weights, mask=columns < WIDTH)
            unit *= weights
        tl.store(targets + columns, unit, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def cosines_kernel(
    products: tensor, cosines: tensor, inverses: tensor, count: tensor, BLOCK: constexpr
) -> None:
    """With attention: from the two products of `operands` to the cosines and 1/‖q ⊙ A‖."""
    places = indices(tl.program_id(0), BLOCK)
    inside = places < count
    inverse = inverse_norm(load_part(products + count, places, 1, inside))
    tl.store(inverses + places, inverse, mask=inside)
    tl.store(cosines + places, inverse * load_part(products, places, 1, inside), mask=inside)


@triton.jit(do_not_specialize=["batch", "layers", "components", "frozen"])
def key_gradients_kernel(
    queries: tensor,
    query_strides: tl.tuple,
    by_cosines: tensor,
    cosines: tensor,
    inverses: tensor,
    attention: tensor,
    fresh: tensor,
    by_keys: tensor,
    by_attention: tensor,
    batch: tensor,
    layers: tensor,
    components: tensor,
    frozen: tensor,
    WIDTH: constexpr,
    SAMPLES: constexpr,
    BLOCK: constexpr,
    ATTENDS: constexpr,
) -> None:
    """One program for a block of one trained key's dimensions. It sums over the whole batch."""
    blocks, trained, count = tl.cdiv(WIDTH, BLOCK), components - frozen, layers * components
    row = (tl.program_id(0) // blocks).to(tl.int64)
    layer, component = row // trained, row % trained
    key = layer * components + frozen + component
    columns = indices(tl.program_id(0) % blocks, BLOCK)
    by_cosines += layer * batch * trained + component

    pulls = tl.zeros([SAMPLES, BLOCK], tl.float32)
    shrinks = tl.zeros([SAMPLES, BLOCK], tl.float32)
    # The gradient along the key itself is Σ_b gradient·cosine, which needs no sum over dimensions.
    along = tl.zeros([SAMPLES], tl.float32)
    start = 0
    while start < batch:
        samples = start + tl.arange(0, SAMPLES)
        gradient = load_part(by_cosines, samples, trained, samples < batch)
        weighted = gradient * load_part(cosines + key, samples, count, samples < batch)
        if ATTENDS:
            inverse = load_part(inverses + key, samples, count, samples < batch)
        else:
            inverse = load_part(inverses, samples, 1, samples < batch)
        query = widened(load_tile(queries, samples, columns, query_strides, batch, WIDTH))
        query *= inverse[:, None]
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
        weights = load_part(attention + key * WIDTH, columns, 1, inside)
        total = by_unit * unit - tl.sum(shrinks, 0) * weights
        tl.store(by_attention + row * WIDTH + columns, total, mask=inside)
        by_unit *= weights
    across = by_unit - tl.sum(along) * unit
    tl.store(by_keys + row * WIDTH + columns, key_inverse * across, mask=inside)
