"""The one-versus-all kernels. `products` is features × (in − out), dense."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import LARGEST, row_inverse_norm, scalar


@triton.jit
def _sigmoid(z: tensor) -> tensor:
    small = tl.exp(-tl.abs(z))
    return tl.where(z < 0, small, 1.0) / (1 + small)


@triton.jit
def _softplus(z: tensor) -> tensor:
    """By the series of ln(1 + x) = 2·atanh(x/(2 + x)), which keeps a small x."""
    small = tl.exp(-tl.abs(z))
    s = small / (2 + small)
    t = s * s
    series = 2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9 + t * (2 / 11 + t * (2 / 13))))))
    return tl.where(z < 0, 0.0, z) + s * series


@triton.jit
def _sharpness(temperature: tensor, ON_DEVICE: constexpr) -> tensor:
    temperature = scalar(temperature, ON_DEVICE)
    return 1 / tl.where(temperature > 0, temperature, float("nan"))


@triton.jit(do_not_specialize=["classes", "tasks", "longest"])
def route_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    logits: tensor,
    logit_strides: tl.tuple,
    products: tensor,
    boundaries: tensor,
    out: tensor,
    classes: tensor,
    tasks: tensor,
    longest: tensor,
    temperature: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    TASKS: constexpr,
    CLASSES: constexpr,
    PREDICTS: constexpr,
    TEMPERATURE_ON_DEVICE: constexpr,
) -> None:
    """One program a sample: each task's score, or only the class that wins with them."""
    row = tl.program_id(0).to(tl.int64)
    scale = row_inverse_norm(features + row * feature_strides[0], feature_strides[1], WIDTH, BLOCK)
    scale *= _sharpness(temperature, TEMPERATURE_ON_DEVICE)
    # Each place of the tile sees its classes in rising order, and keeps the first of its best.
    best = tl.full([TASKS, CLASSES], -LARGEST, tl.float32)
    winners = tl.zeros([TASKS, CLASSES], tl.int64)
    first = 0
    while first < tasks:
        task_ids = first + tl.arange(0, TASKS)
        starts = tl.load(boundaries + task_ids, mask=task_ids < tasks, other=0)[:, None]
        stops = tl.load(boundaries + task_ids + 1, mask=task_ids < tasks, other=0)[:, None]
        largest = tl.full([TASKS, CLASSES], -float("inf"), tl.float32)
        nans = tl.zeros([TASKS, CLASSES], tl.float32)  # a maximum would drop them
        offset = 0
        while offset < longest:
            columns = starts + offset + tl.arange(0, CLASSES)[None, :]
            values = tl.load(products + row * classes + columns, columns < stops, -float("inf"))
            largest = tl.where(values > largest, values, largest)
            nans += tl.where(values != values, values, 0.0)
            offset += CLASSES
        margins = scale * tl.where(task_ids < tasks, tl.max(largest, 1), 0.0) + tl.sum(nans, 1)
        if PREDICTS:
            log_scores = -_softplus(-margins)[:, None]
            offset = 0
            while offset < longest:
                columns = starts + offset + tl.arange(0, CLASSES)[None, :]
                places = logits + row * logit_strides[0] + columns * logit_strides[1]
                sums = tl.load(places, mask=columns < stops, other=0.0).to(tl.float32) + log_scores
                sums = tl.where(sums != sums, float("inf"), sums)  # as in `argmax`, NaN wins
                better = (columns < stops) & (sums > best)
                best, winners = tl.where(better, sums, best), tl.where(better, columns, winners)
                offset += CLASSES
        else:
            tl.store(out + row * tasks + task_ids, _sigmoid(margins), mask=task_ids < tasks)
        first += TASKS
    if PREDICTS:
        tl.store(out + row, tl.min(tl.where(best == tl.max(best), winners, classes)))


@triton.jit(do_not_specialize=["classes"])
def loss_kernel(
    features: tensor,
    feature_strides: tl.tuple,
    labels: tensor,
    label_stride: tensor,
    products: tensor,
    losses: tensor,
    alongs: tensor,
    classes: tensor,
    temperature: tensor,
    positive: tensor,
    scale: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    CLASSES: constexpr,
    TEMPERATURE_ON_DEVICE: constexpr,
    POSITIVE_ON_DEVICE: constexpr,
) -> None:
    """One program a sample: its scaled loss, and in place of each product, the derivative in it."""
    row = tl.program_id(0).to(tl.int64)
    inverse = row_inverse_norm(
        features + row * feature_strides[0], feature_strides[1], WIDTH, BLOCK
    )
    to_margin = inverse * _sharpness(temperature, TEMPERATURE_ON_DEVICE)
    label = tl.load(labels + row * label_stride).to(tl.int64)
    share = scalar(positive, POSITIVE_ON_DEVICE)
    valid = (label >= 0) & (label < classes) & (share >= 0) & (share <= 1)
    share = tl.where(valid, share, float("nan"))
    products += row * classes

    loss = tl.zeros([CLASSES], tl.float32)
    along = tl.zeros([CLASSES], tl.float32)
    start = 0
    while start < classes:
        columns = start + tl.arange(0, CLASSES)
        inside, is_label = columns < classes, columns == label
        z = to_margin * tl.load(products + columns, mask=inside, other=0.0)
        weight = tl.where(inside, scale * tl.where(is_label, share, 1 - share), 0.0)
        wrong = tl.where(is_label, -z, z)
        slope = tl.where(is_label, -weight, weight) * _sigmoid(wrong)
        loss += weight * _softplus(wrong)
        along += slope * z
        tl.store(products + columns, slope * to_margin, mask=inside)
        start += CLASSES
    tl.store(losses + row, tl.sum(loss))
    tl.store(alongs + row, tl.sum(along) * inverse * inverse)
