"""The random numbers of the kernels. docs/ops.md defines the counter layout, which is API."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

NOISE, ROUNDING = tl.constexpr(0), tl.constexpr(1)
_ROOT_HALF = tl.constexpr(0x3F3504F3)  # the fp32 bits of √½


@triton.jit
def words(
    seed: tensor, offset: tensor, place: tensor, PURPOSE: constexpr, group: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """The four words of each group. The seed, the offset and the groups are int64."""
    zeros = tl.zeros(group.shape, tl.uint32)
    label = (group >> 32 | place << 8 | PURPOSE << 31).to(tl.uint32)
    low, high = zeros + offset.to(tl.uint32), zeros + (offset >> 32).to(tl.uint32)
    return tl.philox(seed, group.to(tl.uint32), label, low, high)


@triton.jit
def in_order(first: tensor, second: tensor, third: tensor, fourth: tensor) -> tensor:
    """Gives element 4g + k the kth value of group g."""
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def normals(seed: tensor, offset: tensor, place: tensor, group: tensor) -> tensor:
    """Four standard normal numbers for each group, in the order of the elements."""
    first, second, third, fourth = words(seed, offset, place, NOISE, group)
    first_cosine, first_sine = _box_muller(first, second)
    second_cosine, second_sine = _box_muller(third, fourth)
    return in_order(first_cosine, first_sine, second_cosine, second_sine)


# The polynomials are those of csrc/common/philox.h, so that all backends agree up to rounding. A
# GPU's fast logarithm loses the small radii, and its exact sine needs local memory.
@triton.jit
def _box_muller(first: tensor, second: tensor) -> tuple[tensor, tensor]:
    uniform = ((first >> 8).to(tl.int32) + 1).to(tl.float32) * 5.9604644775390625e-08
    radius = tl.sqrt(_squared_radius(uniform))
    # The nearest half turn becomes a sign, and what is left of the angle lies in [−π/2, π/2).
    radius = tl.where((second >> 30 ^ second >> 31) & 1 == 1, -radius, radius)
    angle = (second >> 8 << 9).to(tl.int32, bitcast=True).to(tl.float32) * 7.314590396335798e-10
    square = angle * angle
    cosine = (2.31524167e-05 * square - 0.00138536295) * square + 0.0416635732
    cosine = (cosine * square - 0.499999048) * square + 0.999999953
    sine = (2.60510763e-06 * square - 0.000198090174) * square + 0.00833305017
    sine = (sine * square - 0.166666579) * square + 1.0
    return radius * cosine, radius * angle * sine


@triton.jit
def _squared_radius(uniform: tensor) -> tensor:
    """−2 ln u, from u = (1 + f)·2^exponent with 1 + f between √½ and √2."""
    shifted = uniform.to(tl.int32, bitcast=True) + (0x3F800000 - _ROOT_HALF)
    exponent = ((shifted >> 23) - 127).to(tl.float32)
    f = ((shifted & 0x007FFFFF) + _ROOT_HALF).to(tl.float32, bitcast=True) - 1.0
    series = ((-0.170666261 * f + 0.285385164) * f - 0.299548026) * f + 0.331559858
    series = ((series * f - 0.399118667) * f + 0.500027044) * f - 0.666683866
    series = (series * f + 0.999999928) * f - 1.99999995
    return exponent * -1.38629436 + f * series
