"""The ETF kernels.

The feature width is a constant, since a model has one. The numbers of samples and classes are not,
since they change during a run.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import (
    LARGEST,
    dot,
    indices,
    inverse_norm,
    load_part,
    load_tile,
    row_inverse_norm,
    scalar,
)


@triton.jit(do_not_specialize=["classes"])
def loss_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    vertices: tensor,
    vertex_strides: tl.tuple,
    teacher: tensor,
    teacher_strides: tl.tuple,
    labels: tensor,
    label_stride: tensor,
    classes: tensor,
    align: tensor,
    distill: tensor,
    scale: tensor,
    losses: tensor,
    gradient: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    DISTILLS: constexpr,
    WITH_GRADIENT: constexpr,
    ALIGN_ON_DEVICE: constexpr,
    DISTILL_ON_DEVICE: constexpr,
) -> None:
    """One program a sample: its scaled loss and, in a second sweep from the cache, its gradient."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row * label_stride).to(tl.int64)
    known = (label >= 0) & (label < classes)
    readable = tl.where(known, WIDTH, 0)  # of the vertex
    features += row * feature_strides[0]
    vertices += tl.where(known, label, 0) * vertex_strides[0]
    teacher += row * teacher_strides[0]

    xx = tl.zeros([BLOCK], tl.float32)
    xe = tl.zeros([BLOCK], tl.float32)
    xt = tl.zeros([BLOCK], tl.float32)
    tt = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = load_part(features, columns, feature_strides[1], columns < WIDTH)
        xx += x * x
        xe += x * load_part(vertices, columns, vertex_strides[1], columns < readable)
        if DISTILLS:
            t = load_part(teacher, columns, teacher_strides[1], columns < WIDTH)
            xt += x * t
            tt += t * t

    inverse = inverse_norm(tl.sum(xx))
    aligned = tl.where(known, tl.sum(xe) * inverse, float("nan"))
    pull = scale * scalar(align, ALIGN_ON_DEVICE) * (aligned - 1)
    loss, along = pull * (aligned - 1), pull * aligned
    if DISTILLS:
        teacher_inverse = inverse_norm(tl.sum(tt))
        kept = tl.sum(xt) * inverse * teacher_inverse
        hold = scale * scalar(distill, DISTILL_ON_DEVICE) * (kept - 1)
        loss, along = loss + hold * (kept - 1), along + hold * kept
    tl.store(losses + row, 0.5 * loss)

    if WITH_GRADIENT:
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < WIDTH
            total = pull * load_part(vertices, columns, vertex_strides[1], columns < readable)
            total -= along * inverse * load_part(features, columns, feature_strides[1], inside)
            if DISTILLS:
                total += (
                    hold * teacher_inverse * load_part(teacher, columns, teacher_strides[1], inside)
                )
            tl.store(gradient + row * WIDTH + columns, inverse * total, mask=inside)


@triton.jit
def _ranked(scores: tensor) -> tensor:
    """As in `argmax`, NaN wins. Minus infinity is left for what is not allowed."""
    return tl.where(scores != scores, float("inf"), tl.maximum(scores, -LARGEST))


@triton.jit(do_not_specialize=["count", "classes"])
def best_of_tiles_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    vertices: tensor,
    vertex_strides: tl.tuple,
    mask: tensor,
    mask_strides: tl.tuple,
    count: tensor,
    classes: tensor,
    scores: tensor,
    candidates: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    CLASSES: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    MASKED: constexpr,
) -> None:
    """A tile of features × vertices, of which it stores each row's best score and class."""
    # Neighbouring programs share their features, which then come from the cache.
    tiles = tl.cdiv(classes, CLASSES)
    tile = tl.program_id(0) % tiles
    rows, class_ids = indices(tl.program_id(0) // tiles, ROWS), indices(tile, CLASSES)
    products = tl.zeros([ROWS, CLASSES], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        x = load_tile(features, rows, columns, feature_strides, count, WIDTH)
        e = load_tile(vertices, class_ids, columns, vertex_strides, classes, WIDTH)
        products = dot(x, tl.trans(e), products, PRECISION)

    inside = (rows[:, None] < count) & (class_ids[None, :] < classes)
    if MASKED:
        inside &= load_tile(mask, rows, class_ids, mask_strides, count, classes) != 0
    products = tl.where(inside, _ranked(products), -float("inf"))
    best, place = tl.max(products, 1, return_indices=True, return_indices_tie_break_left=True)
    tl.store(scores + rows * tiles + tile, best, mask=rows < count)
    tl.store(candidates + rows * tiles + tile, tile.to(tl.int64) * CLASSES + place, rows < count)


@triton.jit(do_not_specialize=["count", "mask_row_stride"])
def winner_kernel(
    scores: tensor,
    count: tensor,
    mask: tensor,
    mask_row_stride: tensor,
    mask_stride: tensor,
    candidates: tensor,
    winners: tensor,
    CLASSES: constexpr,
    MASKED: constexpr,
    OF_TILES: constexpr,
) -> None:
    """One program a sample: the first best of its `count` scores, or −1 if none is allowed.

    With OF_TILES the scores are those of `best_of_tiles_kernel`, and `candidates` their classes.
    """
    row = tl.program_id(0).to(tl.int64)
    best = tl.full([CLASSES], -float("inf"), tl.float32)
    places = tl.full([CLASSES], -1, tl.int64)
    start = row * 0
    while start < count:
        columns = start + tl.arange(0, CLASSES)
        allowed = columns < count
        if MASKED:
            allowed &= (
                tl.load(mask + row * mask_row_stride + columns * mask_stride, allowed, 0) != 0
            )
        values = tl.load(scores + row * count + columns, mask=allowed, other=0.0)
        if not OF_TILES:
            values = _ranked(values)
        better = allowed & (values > best)
        best, places = tl.where(better, values, best), tl.where(better, columns, places)
        start += CLASSES
    winner = tl.min(tl.where(best == tl.max(best), places, count))
    if OF_TILES:
        winner = tl.load(candidates + row * count + winner, mask=winner >= 0, other=-1)
    tl.store(winners + row, winner)


@triton.jit(do_not_specialize=["classes"])
def cosines_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    products: tensor,
    classes: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    CLASSES: constexpr,
) -> None:
    """One program a sample: from its products with the vertices to their cosines, in place."""
    row = tl.program_id(0).to(tl.int64)
    features += row * feature_strides[0]
    inverse = row_inverse_norm(features, feature_strides[1], WIDTH, BLOCK)
    products += row * classes
    start = 0
    while start < classes:
        columns = start + tl.arange(0, CLASSES)
        inside = columns < classes
        tl.store(products + columns, inverse * load_part(products, columns, 1, inside), mask=inside)
        start += CLASSES


@triton.jit
def normalize_backward_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    gradient: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """One program a sample: from the gradient of x/‖x‖ to that of x, in place."""
    row = tl.program_id(0).to(tl.int64)
    features += row * feature_strides[0]
    gradient += row * WIDTH
    xx = tl.zeros([BLOCK], tl.float32)
    xg = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = load_part(features, columns, feature_strides[1], columns < WIDTH)
        xx += x * x
        xg += x * load_part(gradient, columns, 1, columns < WIDTH)
    inverse = inverse_norm(tl.sum(xx))
    along = tl.sum(xg) * inverse * inverse
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        x = load_part(features, columns, feature_strides[1], inside)
        total = load_part(gradient, columns, 1, inside) - along * x
        tl.store(gradient + columns, inverse * total, mask=inside)
