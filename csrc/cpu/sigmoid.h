// The sigmoid and its logarithm on a vector, accurate in both tails.
#pragma once

#include "../common/philox.h"
#include "simd.h"

namespace clk::CLK_ISA {

// e^-|z|, and 0 where that is no normal number.
CLK_INLINE Float decay(Float z) {
  const Float x = z < 0.0f ? z : -z;
  constexpr float kRounder = 12582912.0f;  // adding 1.5 * 2^23 leaves a whole number in the low bits
  const Float shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Float rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  const Float power = bit_cast<Float>((bit_cast<Word>(shifted) + 127u) << 23);
  const Float series = polynomial(rest, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120,
                                  1.0f / 720, 1.0f / 5040);
  return x < -87.0f ? Float{} : power * series;
}

struct Sigmoid {
  Float z, small;

  CLK_INLINE explicit Sigmoid(Float z) : z(z), small(decay(z)) {}

  CLK_INLINE Float value() const { return (z < 0.0f ? small : Float{} + 1.0f) / (1.0f + small); }

  // -ln(1 - value), by the series of ln(1 + x) = 2 atanh(x / (2 + x)).
  CLK_INLINE Float softplus() const {
    const Float s = small / (2.0f + small);
    return (z < 0.0f ? Float{} : z) + s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7,
                                                     2.0f / 9, 2.0f / 11, 2.0f / 13);
  }
};

}  // namespace clk::CLK_ISA
