"""What the kernels share. All arithmetic is in fp32, and all offsets in 64 bits."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

SMALLEST = tl.constexpr(1.1754943508222875e-38)
LARGEST = tl.constexpr(3.4028234663852886e38)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_range(end: tensor, num_stages: int | None = None) -> range:
    return range(end.handle.data.item())


# A loop that Triton can pipeline, whose count is known only at run time. The interpreter of
# Triton 3.6 cannot read such a count by itself.
counting = _interpreted_range if _INTERPRETED else tl.range


@triton.jit
def indices(block: tensor, SIZE: constexpr) -> tensor:
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_tile(
    matrix: tensor, rows: tensor, columns: tensor, strides: tl.tuple, height: tensor, width: tensor
) -> tensor:
    """As it is stored, with zeros past the edges."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    offsets = rows[:, None].to(tl.int64) * strides[0] + columns[None, :].to(tl.int64) * strides[1]
    return tl.load(matrix + offsets, mask=inside, other=0.0)


@triton.jit
def load_part(row: tensor, columns: tensor, stride: tensor, inside: tensor) -> tensor:
    return tl.load(row + columns.to(tl.int64) * stride, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def inverse_norm(squares: tensor) -> tensor:
    """A row of zeros has cosine 0 and gradient 0."""
    zero = squares < SMALLEST  # the GPU's root takes a subnormal number for 0
    return tl.where(zero, 0.0, tl.rsqrt(tl.where(zero, 1.0, squares)))


@triton.jit
def scalar(value: tensor, ON_DEVICE: constexpr) -> tensor:
    if ON_DEVICE:
        value = tl.load(value)
    return tl.cast(value, tl.float32)


@triton.jit
def row_inverse_norm(row: tensor, stride: tensor, WIDTH: constexpr, BLOCK: constexpr) -> tensor:
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = load_part(row, columns, stride, columns < WIDTH)
        squares += x * x
    return inverse_norm(tl.sum(squares))


# These two convert bf16 by its bits, because Triton's interpreter neither rounds it nor keeps its
# subnormal numbers. So the interpreter tests the code that a GPU runs.
@triton.jit
def widened(values: tensor) -> tensor:
    """Any floating-point values in fp32."""
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrowed(values: tensor, DTYPE: constexpr) -> tensor:
    """The nearest values of that dtype. A tie goes to the even one."""
    if tl.bfloat16 == DTYPE and values.dtype != DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values != values, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        narrow = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = values.to(DTYPE)
    return narrow


@triton.jit
def _nearest_tf32(values: tensor) -> tensor:
    """Tensor cores drop the last 13 bits, which would shrink every product. So round them first."""
    bits = (values.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(values != values, float("nan"), bits.to(tl.float32, bitcast=True))


@triton.jit
def dot(left: tensor, right: tensor, total: tensor, PRECISION: constexpr) -> tensor:
    """total + left @ right, for tiles as they were loaded and the `precision` of their tensors."""
    if PRECISION == "16-bit" and not _INTERPRETED:  # the interpreter cannot multiply bf16
        total = tl.dot(left, right, total)
    elif PRECISION == "tf32":
        left, right = _nearest_tf32(widened(left)), _nearest_tf32(widened(right))
        total = tl.dot(left, right, total, input_precision="tf32")
    else:
        total = tl.dot(widened(left), widened(right), total, input_precision="tf32x3")
    return total
