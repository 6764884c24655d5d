"""The ETF kernels.

The feature width is a constant, since a model has one. The numbers of samples and classes are not,
since they change during a run.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import (
    LARGEST,
    indices,
    inverse_norm,
    load_part,
    load_tile,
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


@triton.jit(do_not_specialize=["count", "classes"])
def scores_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    vertices: tensor,
    vertex_strides: tl.tuple,
    mask: tensor,
    mask_strides: tl.tuple,
    count: tensor,
    classes: tensor,
    scores: tensor,
    winners: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    CLASSES: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    COSINES: constexpr,
    MASKED: constexpr,
) -> None:
    """A tile of features × vertices. Stores its cosines, or only each row's best."""
    # Neighbouring programs share their features, which then come from the cache.
    tiles = tl.cdiv(classes, CLASSES)
    tile = tl.program_id(0) % tiles
    rows, class_ids = indices(tl.program_id(0) // tiles, ROWS), indices(tile, CLASSES)
    products = tl.zeros([ROWS, CLASSES], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        x = load_tile(features, rows, columns, feature_strides, count, WIDTH)
        e = load_tile(vertices, class_ids, columns, vertex_strides, classes, WIDTH)
        products = tl.dot(x, tl.trans(e), products, input_precision=PRECISION)

    inside = (rows[:, None] < count) & (class_ids[None, :] < classes)
    if COSINES:
        # A loop of its own: given a second reader of the product's operand, Triton 3.6 on sm_90
        # refills its shared memory while the asynchronous product may still be reading it.
        squares = tl.zeros([ROWS, DEPTH], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            part = load_tile(
                features, rows, start + tl.arange(0, DEPTH), feature_strides, count, WIDTH
            )
            squares += part * part
        cosines = products * inverse_norm(tl.sum(squares, 1))[:, None]
        tl.store(scores + rows[:, None] * classes + class_ids[None, :], cosines, mask=inside)
    else:
        if MASKED:
            inside &= load_tile(mask, rows, class_ids, mask_strides, count, classes) != 0
        # As in `argmax`, NaN wins. Only what is not allowed may be minus infinity.
        products = tl.where(products != products, float("inf"), tl.maximum(products, -LARGEST))
        products = tl.where(inside, products, -float("inf"))
        best, place = tl.max(products, 1, return_indices=True, return_indices_tie_break_left=True)
        winner = tl.where(best == -float("inf"), -1, tile.to(tl.int64) * CLASSES + place)
        tl.store(scores + rows * tiles + tile, best, mask=rows < count)
        tl.store(winners + rows * tiles + tile, winner, mask=rows < count)


@triton.jit(do_not_specialize=["count", "tiles"])
def best_tile_kernel(
    scores: tensor,
    candidates: tensor,
    count: tensor,
    tiles: tensor,
    winners: tensor,
    ROWS: constexpr,
) -> None:
    """From each tile's best class to each row's. The earlier tile wins a tie."""
    rows = indices(tl.program_id(0), ROWS)
    best = tl.full([ROWS], -float("inf"), tl.float32)
    winner = tl.full([ROWS], -1, tl.int64)
    tile = 0
    while tile < tiles:
        score = tl.load(scores + rows * tiles + tile, mask=rows < count, other=0.0)
        candidate = tl.load(candidates + rows * tiles + tile, mask=rows < count, other=0)
        winner = tl.where(score > best, candidate, winner)
        best = tl.maximum(best, score)
        tile += 1
    tl.store(winners + rows, winner, mask=rows < count)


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
