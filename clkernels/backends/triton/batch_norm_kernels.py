"""The kernels of batch normalisation over segments of a batch, which batch_norm.py launches.

`bounds` holds the first sample of each segment, and then the batch size, each n as 2n + 3. `plane`
is how many consecutive elements belong to one channel: a sample's positions, or 1 with the channels
last. The channels come as `groups` of GROUP, from which Triton knows how many it can load at once.
`partials` is [segments, parts, 3, channels].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from clkernels.backends.triton.blocks import counting, narrowed, widened


@triton.jit
def _program(
    bounds: tl.tuple,
    parts: tensor,
    channels: tensor,
    positions: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    LONG: constexpr,
) -> tuple[tensor, ...]:
    """This program's slot among the parts of all segments, its channels, and its range of rows."""
    blocks = tl.cdiv(channels, COLUMNS)
    slot = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    first, last = slot * 0, slot * 0
    for index in tl.static_range(len(bounds) - 1):
        first = tl.where(slot // parts == index, bounds[index], first)
        last = tl.where(slot // parts == index, bounds[index + 1], last)
    first, last = (first >> 1) - 1, (last >> 1) - 1
    if LONG:
        first, last = first.to(tl.int64), last.to(tl.int64)
    share = tl.cdiv((last - first) * positions, parts * ROWS) * ROWS
    begin = first * positions + slot % parts * share
    return slot, columns, begin, tl.minimum(begin + share, last * positions)


@triton.jit
def _tile(
    top: tensor, end: tensor, columns: tensor, channels: tensor, plane: tensor, ROWS: constexpr
) -> tuple[tensor, tensor]:
    """The offsets of the rows from `top` on, and which of them exist."""
    rows = top + tl.arange(0, ROWS)
    starts = (rows // plane).to(tl.int64) * channels * plane + rows % plane
    offsets = starts[:, None] + (columns.to(tl.int64) * plane)[None, :]
    return offsets, (rows < end)[:, None] & (columns < channels)[None, :]


@triton.jit
def _load(pointers: tensor, inside: tensor) -> tensor:
    return widened(tl.load(pointers, mask=inside, other=0.0))


@triton.jit
def _store(pointers: tensor, values: tensor, inside: tensor) -> None:
    tl.store(pointers, narrowed(values, pointers.dtype.element_ty), mask=inside)


@triton.jit
def _store_partials(
    partials: tensor, slot: tensor, columns: tensor, channels: tensor, values: tl.tuple
) -> None:
    for index in tl.static_range(3):
        start = (slot.to(tl.int64) * 3 + index) * channels
        tl.store(partials + start + columns, values[index], mask=columns < channels)


@triton.jit
def _load_partials(
    partials: tensor,
    segment: tensor,
    parts: tensor,
    columns: tensor,
    channels: tensor,
    PARTS: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Three tiles [PARTS, columns], with zeros past the last part."""
    part = tl.arange(0, PARTS)
    starts = (segment * parts + part).to(tl.int64) * 3 * channels
    pointers = partials + starts[:, None] + columns[None, :]
    inside = (part < parts)[:, None] & (columns < channels)[None, :]
    counts = _load(pointers, inside)
    return counts, _load(pointers + channels, inside), _load(pointers + 2 * channels, inside)


@triton.jit
def _moments(counts: tensor, means: tensor, deviations: tensor) -> tuple[tensor, tensor, tensor]:
    """A segment's count, mean and variance, from each part's mean and squared deviations."""
    count = tl.maximum(tl.sum(counts, 0), 2.0)  # columns past the last channel have counted nothing
    rough = tl.sum(counts * means, 0) / count
    mean = rough + tl.sum(counts * (means - rough[None, :]), 0) / count
    gaps = means - mean[None, :]
    return count, mean, tl.sum(deviations + counts * gaps * gaps, 0) / count


@triton.jit
def _coefficients(
    weight: tensor,
    bias: tensor,
    statistics: tensor,
    segment: tensor,
    columns: tensor,
    channels: tensor,
) -> tuple[tensor, ...]:
    """The mean, the inverse deviation, the scale and the bias that the forward pass used."""
    real = columns < channels
    moments = statistics + segment.to(tl.int64) * 2 * channels + columns
    inverse = _load(moments + channels, real)
    scale = inverse * _load(weight + columns, real)
    return _load(moments, real), inverse, scale, _load(bias + columns, real)


@triton.jit(do_not_specialize=["segments", "parts", "groups"])
def moments_kernel(
    inputs: tensor,
    partials: tensor,
    batches: tensor,
    bounds: tl.tuple,
    segments: tensor,
    parts: tensor,
    groups: tensor,
    positions: tensor,
    plane: tensor,
    COUNTS: constexpr,
    GROUP: constexpr,
    STAGES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    LONG: constexpr,
) -> None:
    """Leaves each part's count, mean and sum of squared deviations, and counts the batches."""
    channels = groups * GROUP
    slot, columns, begin, end = _program(bounds, parts, channels, positions, ROWS, COLUMNS, LONG)
    count = tl.maximum(end - begin, 0).to(tl.float32)
    # The sums are taken around the first tile's mean, so that their difference does not cancel.
    offsets, inside = _tile(begin, end, columns, channels, plane, ROWS)
    shift = tl.sum(_load(inputs + offsets, inside), 0) / tl.maximum(tl.minimum(count, ROWS), 1.0)
    sums, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in counting(tl.cdiv(end - begin, ROWS), num_stages=STAGES):
        offsets, inside = _tile(begin + tile * ROWS, end, columns, channels, plane, ROWS)
        x = tl.where(inside, _load(inputs + offsets, inside) - shift[None, :], 0.0)
        sums += x
        squares += x * x
    gap = tl.sum(sums, 0) / tl.maximum(count, 1.0)
    deviations = tl.sum(squares, 0) - gap * gap * count
    deviations = tl.where(deviations < 0, 0.0, deviations)
    counts = tl.zeros([COLUMNS], tl.float32) + count
    _store_partials(partials, slot, columns, channels, (counts, shift + gap, deviations))
    if COUNTS:  # noqa: SIM102 (the outer test is made when the kernel is compiled)
        if tl.program_id(0) == 0:
            # All of a program's threads read a scalar and one writes it, which an atomic orders.
            tl.atomic_add(batches, segments.to(tl.int64))


@triton.jit(do_not_specialize=["segments", "parts", "groups"])
def normalize_kernel(
    output: tensor,
    inputs: tensor,
    residual: tensor,
    weight: tensor,
    bias: tensor,
    partials: tensor,
    statistics: tensor,
    running_mean: tensor,
    running_variance: tensor,
    batches: tensor,
    momentum: tensor,
    eps: tensor,
    bounds: tl.tuple,
    segments: tensor,
    parts: tensor,
    groups: tensor,
    positions: tensor,
    plane: tensor,
    ADDS: constexpr,
    RELU: constexpr,
    TRACKS: constexpr,
    AVERAGES: constexpr,
    PARTS: constexpr,
    GROUP: constexpr,
    STAGES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    LONG: constexpr,
) -> None:
    """Writes the output. The programs of the very first part also update the running statistics."""
    channels = groups * GROUP
    slot, columns, begin, end = _program(bounds, parts, channels, positions, ROWS, COLUMNS, LONG)
    segment, real = slot // parts, columns < channels
    counts, means, deviations = _load_partials(partials, segment, parts, columns, channels, PARTS)
    count, mean, variance = _moments(counts, means, deviations)
    inverse = tl.rsqrt(tl.where(real, variance + eps, 1.0))
    if slot % parts == 0:
        moments = statistics + segment.to(tl.int64) * 2 * channels + columns
        tl.store(moments, mean, mask=real)
        tl.store(moments + channels, inverse, mask=real)
    scale, shift = inverse * _load(weight + columns, real), _load(bias + columns, real)
    for tile in counting(tl.cdiv(end - begin, ROWS), num_stages=STAGES):
        offsets, inside = _tile(begin + tile * ROWS, end, columns, channels, plane, ROWS)
        y = (_load(inputs + offsets, inside) - mean[None, :]) * scale[None, :] + shift[None, :]
        if ADDS:
            y += _load(residual + offsets, inside)
        if RELU:
            y = tl.where(y < 0, 0.0, y)  # NaN stays, as in torch
        _store(output + offsets, y, inside)
    if TRACKS:  # noqa: SIM102
        if slot == 0:
            kept_mean = _load(running_mean + columns, real)
            kept_variance = _load(running_variance + columns, real)
            while segment < segments:
                counts, means, deviations = _load_partials(
                    partials, segment, parts, columns, channels, PARTS
                )
                count, mean, variance = _moments(counts, means, deviations)
                segment += 1
                if AVERAGES:  # the first launch has already counted all segments
                    share = 1 / (tl.load(batches) - segments + segment).to(tl.float32)
                else:
                    share = momentum
                kept_mean = (1 - share) * kept_mean + share * mean
                kept_variance = (1 - share) * kept_variance + share * variance * count / (count - 1)
            tl.debug_barrier()  # several threads hold each channel, and all must have read it
            tl.store(running_mean + columns, kept_mean, mask=real)
            tl.store(running_variance + columns, kept_variance, mask=real)


@triton.jit(do_not_specialize=["segments", "parts", "groups"])
def gradient_sums_kernel(
    grads: tensor,
    output: tensor,
    masked: tensor,
    inputs: tensor,
    weight: tensor,
    bias: tensor,
    statistics: tensor,
    partials: tensor,
    bounds: tl.tuple,
    segments: tensor,
    parts: tensor,
    groups: tensor,
    positions: tensor,
    plane: tensor,
    MASKS: constexpr,
    RECOMPUTES: constexpr,
    GROUP: constexpr,
    STAGES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    LONG: constexpr,
) -> None:
    """Leaves each part's count and its shares of the gradients of the bias and the weight.

    With MASKS the ReLU's mask comes from the output, and the masked gradient is stored for the
    residual. With RECOMPUTES it comes from the inputs, which saves reading the output.
    """
    channels = groups * GROUP
    slot, columns, begin, end = _program(bounds, parts, channels, positions, ROWS, COLUMNS, LONG)
    mean, inverse, scale, shift = _coefficients(
        weight, bias, statistics, slot // parts, columns, channels
    )
    counts = tl.zeros([COLUMNS], tl.float32) + tl.maximum(end - begin, 0).to(tl.float32)
    sums, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in counting(tl.cdiv(end - begin, ROWS), num_stages=STAGES):
        offsets, inside = _tile(begin + tile * ROWS, end, columns, channels, plane, ROWS)
        centred = _load(inputs + offsets, inside) - mean[None, :]
        grad = _load(grads + offsets, inside)
        if MASKS:
            grad = tl.where(_load(output + offsets, inside) <= 0, 0.0, grad)
            _store(masked + offsets, grad, inside)
        if RECOMPUTES:
            grad = tl.where(centred * scale[None, :] + shift[None, :] <= 0, 0.0, grad)
        sums += grad
        products += grad * centred
    values = counts, tl.sum(sums, 0), tl.sum(products, 0) * inverse
    _store_partials(partials, slot, columns, channels, values)


@triton.jit(do_not_specialize=["segments", "parts", "groups"])
def input_gradient_kernel(
    input_grad: tensor,
    weight_grad: tensor,
    bias_grad: tensor,
    grads: tensor,
    inputs: tensor,
    weight: tensor,
    bias: tensor,
    statistics: tensor,
    partials: tensor,
    bounds: tl.tuple,
    segments: tensor,
    parts: tensor,
    groups: tensor,
    positions: tensor,
    plane: tensor,
    RECOMPUTES: constexpr,
    PARTS: constexpr,
    GROUP: constexpr,
    STAGES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    LONG: constexpr,
) -> None:
    """Writes the inputs' gradient. The programs of the very first part add up the other two."""
    channels = groups * GROUP
    slot, columns, begin, end = _program(bounds, parts, channels, positions, ROWS, COLUMNS, LONG)
    segment = slot // parts
    mean, inverse, scale, shift = _coefficients(
        weight, bias, statistics, segment, columns, channels
    )
    counts, sums, products = _load_partials(partials, segment, parts, columns, channels, PARTS)
    count = tl.maximum(tl.sum(counts, 0), 1.0)
    by_bias, by_weight = tl.sum(sums, 0), tl.sum(products, 0)
    slope, offset = scale * inverse * by_weight / count, scale * by_bias / count
    for tile in counting(tl.cdiv(end - begin, ROWS), num_stages=STAGES):
        offsets, inside = _tile(begin + tile * ROWS, end, columns, channels, plane, ROWS)
        centred = _load(inputs + offsets, inside) - mean[None, :]
        grad = _load(grads + offsets, inside)
        if RECOMPUTES:
            grad = tl.where(centred * scale[None, :] + shift[None, :] <= 0, 0.0, grad)
        along = centred * slope[None, :] + offset[None, :]
        _store(input_grad + offsets, grad * scale[None, :] - along, inside)
    if slot == 0:
        segment += 1
        while segment < segments:
            counts, sums, products = _load_partials(
                partials, segment, parts, columns, channels, PARTS
            )
            by_bias += tl.sum(sums, 0)
            by_weight += tl.sum(products, 0)
            segment += 1
        tl.store(bias_grad + columns, by_bias, mask=columns < channels)
        tl.store(weight_grad + columns, by_weight, mask=columns < channels)
