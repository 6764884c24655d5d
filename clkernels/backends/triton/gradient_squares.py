"""The squares of a convolution's per-sample weight gradients, which stay in registers."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.reference.gradient_squares import Geometry
from clkernels.backends.triton.blocks import widened
from clkernels.backends.triton.launching import Tile, launch, precision

# A program holds two tiles, one sample's gradient and the sum of squares, hence eight warps.
TILE = Tile(rows=64, columns=64, depth=16, warps=8, stages=3)
# A layer with fewer tiles than this also splits its samples, so that a large GPU has work.
_LEAST_PROGRAMS = 256
# The loop over positions has a constant bound, so that it is pipelined. It is rounded up to a
# multiple of this, so that sequences of many lengths share a compiled kernel.
_POSITION_QUANTUM = 64


def accumulate_gradient_squares_(
    total: Tensor, inputs: Tensor, grads: Tensor, geometry: Geometry
) -> None:
    """The arguments are those of the reference."""
    outputs, channels, kernel_height, kernel_width = total.shape
    samples, positions = len(inputs), grads.shape[2] * grads.shape[3]
    taps = kernel_height * kernel_width
    tiles = triton.cdiv(outputs, TILE.rows) * triton.cdiv(channels * taps, TILE.columns)
    share = triton.cdiv(samples, triton.cdiv(_LEAST_PROGRAMS, tiles))
    splits = triton.cdiv(samples, share)
    # Partial sums are added in a fixed order, which atomics would not be.
    out = total if splits == 1 else total.new_empty(splits, *total.shape)
    quantum = TILE.depth if positions < _POSITION_QUANTUM else _POSITION_QUANTUM
    launch(
        gradient_squares_kernel,
        tiles * splits,
        out,
        inputs,
        inputs.stride(),
        grads,
        grads.stride(),
        samples,
        share,
        outputs,
        channels,
        tuple(inputs.shape[2:]),
        grads.shape[3],
        positions,
        KERNEL=(kernel_height, kernel_width),
        STRIDE=geometry.stride,
        PADDING=geometry.padding_before,
        DILATION=geometry.dilation,
        MOST_POSITIONS=triton.cdiv(positions, quantum) * quantum,
        ADDS=splits == 1,
        ROWS=TILE.rows,
        COLUMNS=TILE.columns,
        DEPTH=TILE.depth,
        PRECISION=precision(inputs, grads),
        num_warps=TILE.warps,
        num_stages=TILE.stages,
        maxnreg=255,  # left to itself, ptxas spills a few bytes to stay within 128
    )
    if splits > 1:
        total += out.sum(0)


@triton.jit(do_not_specialize=["samples", "share"])
def gradient_squares_kernel(
    out: tensor,
    inputs: tensor,
    input_strides: tl.tuple,
    grads: tensor,
    grad_strides: tl.tuple,
    samples: tensor,
    share: tensor,
    outputs: tensor,
    channels: tensor,
    image: tl.tuple,
    output_width: tensor,
    positions: tensor,
    KERNEL: constexpr,
    STRIDE: constexpr,
    PADDING: constexpr,
    DILATION: constexpr,
    MOST_POSITIONS: constexpr,
    ADDS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
) -> None:
    """A program takes `share` samples, and a tile of output channels by (tap, input channel)."""
    taps = KERNEL[0] * KERNEL[1]
    across, down = tl.cdiv(channels * taps, COLUMNS), tl.cdiv(outputs, ROWS)
    split = (tl.program_id(0) // (across * down)).to(tl.int64)
    rows = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    tap, channel = columns // channels, columns % channels
    top = tap // KERNEL[1] * DILATION[0] - PADDING[0]
    left = tap % KERNEL[1] * DILATION[1] - PADDING[1]
    input_columns = (
        channel.to(tl.int64) * input_strides[1]
        + top.to(tl.int64) * input_strides[2]
        + left.to(tl.int64) * input_strides[3]
    )
    grad_rows = rows.to(tl.int64) * grad_strides[1]
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    sample = split * share
    end = tl.minimum(sample + share, samples)
    while sample < end:
        gradient = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, MOST_POSITIONS, DEPTH):
            position = start + tl.arange(0, DEPTH)
            y, x = position // output_width, position % output_width
            offsets = y.to(tl.int64) * grad_strides[2] + x.to(tl.int64) * grad_strides[3]
            grad = tl.load(
                grads + sample * grad_strides[0] + grad_rows[:, None] + offsets[None, :],
                mask=(rows < outputs)[:, None] & (position < positions)[None, :],
                other=0.0,
            )
            y, x = y * STRIDE[0], x * STRIDE[1]
            offsets = y.to(tl.int64) * input_strides[2] + x.to(tl.int64) * input_strides[3]
            image_y, image_x = y[:, None] + top[None, :], x[:, None] + left[None, :]
            inside = (image_y >= 0) & (image_y < image[0]) & (image_x >= 0) & (image_x < image[1])
            patch = tl.load(
                inputs + sample * input_strides[0] + offsets[:, None] + input_columns[None, :],
                mask=inside & (position < positions)[:, None] & (tap < taps)[None, :],
                other=0.0,
            )
            gradient = tl.dot(widened(grad), widened(patch), gradient, input_precision=PRECISION)
        squares += gradient * gradient
        sample += 1
    targets = out + ((split * outputs + rows[:, None]) * channels + channel[None, :]) * taps
    targets += tap[None, :]
    written = (rows < outputs)[:, None] & (tap < taps)[None, :]
    if ADDS:
        squares += tl.load(targets, mask=written, other=0.0)
    tl.store(targets, squares, mask=written)
