"""The squares of a convolution's per-sample weight gradients, which stay in registers."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.reference.gradient_squares import Geometry
from clkernels.backends.triton.blocks import counting, dot
from clkernels.backends.triton.launching import Tile, launch, precision

# A program holds two tiles, one sample's gradient and the sum of squares, hence eight warps.
# 16-bit operands take twice the depth, so that a thread copies 16 bytes of them too.
TILE = Tile(rows=64, columns=64, depth=16, warps=8, stages=3)
# A layer with fewer tiles than this also splits its samples, so that a large GPU has work. If that
# is not enough, it splits each sample's positions, into pieces of at least so many.
_LEAST_PROGRAMS, _LEAST_POSITIONS = 256, 64


def accumulate_gradient_squares_(
    total: Tensor, inputs: Tensor, grads: Tensor, geometry: Geometry
) -> None:
    """The arguments are those of the reference."""
    outputs, channels, kernel_height, kernel_width = total.shape
    samples, positions = len(inputs), grads.shape[2] * grads.shape[3]
    taps = kernel_height * kernel_width
    strides = [image.stride(axis) for image in (inputs, grads) for axis in (0, 2, 3)]
    group = math.gcd(8, channels, outputs, *strides)
    # Without groups, elements are loaded one by one, for which a whole tile lacks registers.
    width = TILE.columns if group > 1 else TILE.columns // 2
    tiles = triton.cdiv(outputs, TILE.rows) * triton.cdiv(channels * taps, width)
    share = triton.cdiv(samples, triton.cdiv(_LEAST_PROGRAMS, tiles))
    splits = triton.cdiv(samples, share)
    pieces = max(1, min(_LEAST_PROGRAMS // (tiles * samples), positions // _LEAST_POSITIONS))
    # Partial sums are added in a fixed order, which atomics would not be.
    out = total if splits * pieces == 1 else total.new_empty(splits, pieces, *total.shape)
    launch(
        gradient_squares_kernel,
        tiles * splits * pieces,
        out,
        inputs,
        inputs.stride(),
        grads,
        grads.stride(),
        samples,
        share,
        pieces,
        outputs,
        channels,
        tuple(inputs.shape[2:]),
        grads.shape[3],
        positions,
        KERNEL=(kernel_height, kernel_width),
        STRIDE=geometry.stride,
        PADDING=geometry.padding_before,
        DILATION=geometry.dilation,
        GROUP=group,
        OFFSETS=tl.int32 if max(_reach(inputs), _reach(grads)) < 1 << 31 else tl.int64,
        ROWS=TILE.rows,
        COLUMNS=width,
        DEPTH=TILE.depth * 4 // max(inputs.element_size(), grads.element_size()),
        PRECISION=precision(inputs, grads),
        num_warps=TILE.warps,
        num_stages=TILE.stages,
        maxnreg=255,  # left to itself, ptxas spills a few bytes to stay within 128
    )
    if pieces > 1:
        total += out.sum(1).square_().sum(0)
    elif splits > 1:
        total += out.sum((0, 1))


def _reach(images: Tensor) -> int:
    """The largest offset within one sample."""
    sides = zip(images.shape[1:], images.stride()[1:], strict=True)
    return sum((size - 1) * stride for size, stride in sides)


@triton.jit
def _whole(value: tensor, GROUP: constexpr) -> tensor:
    """The value, which GROUP divides. By itself, Triton knows that only of 16."""
    if GROUP > 1:
        value = value // GROUP * GROUP
    return value


@triton.jit
def _whole_strides(strides: tl.tuple, GROUP: constexpr) -> tuple[tensor, ...]:
    return _whole(strides[0], GROUP), _whole(strides[2], GROUP), _whole(strides[3], GROUP)


@triton.jit(do_not_specialize=["samples", "share", "pieces"])
def gradient_squares_kernel(
    out: tensor,
    inputs: tensor,
    input_strides: tl.tuple,
    grads: tensor,
    grad_strides: tl.tuple,
    samples: tensor,
    share: tensor,
    pieces: tensor,
    outputs: tensor,
    channels: tensor,
    image: tl.tuple,
    output_width: tensor,
    positions: tensor,
    KERNEL: constexpr,
    STRIDE: constexpr,
    PADDING: constexpr,
    DILATION: constexpr,
    GROUP: constexpr,
    OFFSETS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
) -> None:
    """A program takes `share` samples, and a tile of output channels by (tap, input channel).

    With several `pieces` it takes one piece of one sample's positions, and stores their share of
    the gradient, which can be squared only after the sum.
    """
    taps, channels, outputs = KERNEL[0] * KERNEL[1], _whole(channels, GROUP), _whole(outputs, GROUP)
    input_sample, input_down, input_across = _whole_strides(input_strides, GROUP)
    grad_sample, grad_down, grad_across = _whole_strides(grad_strides, GROUP)
    across, down = tl.cdiv(channels * taps, COLUMNS), tl.cdiv(outputs, ROWS)
    slot = tl.program_id(0) // (across * down)
    steps = tl.cdiv(positions, pieces * DEPTH)
    rows = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    tap, channel = columns // channels, columns % channels
    top = tap // KERNEL[1] * DILATION[0] - PADDING[0]
    left = tap % KERNEL[1] * DILATION[1] - PADDING[1]
    input_columns = (
        channel.to(OFFSETS) * input_strides[1]
        + top.to(OFFSETS) * input_down
        + left.to(OFFSETS) * input_across
    )
    grad_rows = rows.to(OFFSETS) * grad_strides[1]
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    sample = (slot // pieces).to(tl.int64) * share
    end = tl.minimum(sample + share, samples)
    while sample < end:
        gradient = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in counting(steps):
            position = (slot % pieces * steps + step) * DEPTH + tl.arange(0, DEPTH)
            y, x = position // output_width, position % output_width
            offsets = y.to(OFFSETS) * grad_down + x.to(OFFSETS) * grad_across
            grad = tl.load(
                grads + sample * grad_sample + (grad_rows[:, None] + offsets[None, :]),
                mask=(rows < outputs)[:, None] & (position < positions)[None, :],
                other=0.0,
            )
            y, x = y * STRIDE[0], x * STRIDE[1]
            offsets = y.to(OFFSETS) * input_down + x.to(OFFSETS) * input_across
            image_y, image_x = y[:, None] + top[None, :], x[:, None] + left[None, :]
            inside = (image_y >= 0) & (image_y < image[0]) & (image_x >= 0) & (image_x < image[1])
            patch = tl.load(
                inputs + sample * input_sample + (offsets[:, None] + input_columns[None, :]),
                mask=inside & (position < positions)[:, None] & (tap < taps)[None, :],
                other=0.0,
            )
            gradient = dot(grad, patch, gradient, PRECISION)
        squares += tl.where(pieces > 1, gradient, gradient * gradient)
        sample += 1
    targets = (
        out + ((slot.to(tl.int64) * outputs + rows[:, None]) * channels + channel[None, :]) * taps
    )
    targets += tap[None, :]
    written = (rows < outputs)[:, None] & (tap < taps)[None, :]
    if tl.num_programs(0) == across * down:  # `out` is the total itself
        squares += tl.load(targets, mask=written, other=0.0)
    tl.store(targets, squares, mask=written)
