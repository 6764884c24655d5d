// Conversions between fp32 and the 16-bit formats, each held in the low half of a word.
#pragma once

#include "lanes.h"

namespace clk {

// The same order as DTYPE_CODES in clkernels/backends/native/table.py.
enum class Dtype : uint8_t { kFloat32, kBfloat16, kFloat16 };

CLK_INLINE int width_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

constexpr uint32_t kFloatInfinity = 0x7F800000u;
constexpr uint32_t kHalfRebias = (127u - 15u) << 23;
constexpr uint32_t kHalfSmallestNormal = kHalfRebias + (1u << 23);  // the fp32 bits of 2^-14

template <class L>
CLK_INLINE typename L::Float widen(typename L::Word bits, Dtype dtype) {
  using Float = typename L::Float;
  using Word = typename L::Word;
  if (dtype == Dtype::kBfloat16) return bit_cast<Float>(bits << 16);
  const Word shifted = (bits & 0x7FFFu) << 13;
  const Word subnormal = bit_cast<Word>(bit_cast<Float>(shifted + kHalfSmallestNormal) - 0x1p-14f);
  const Word finite = shifted < (1u << 23) ? subnormal : shifted + kHalfRebias;
  const Word magnitude = shifted >= (31u << 23) ? shifted | kFloatInfinity : finite;
  return bit_cast<Float>(magnitude | (bits & 0x8000u) << 16);
}

// Rounds away from zero with the probability of the fraction that is dropped, so that steps
// smaller than the format's spacing still add up.
template <class L>
CLK_INLINE typename L::Word round_stochastically(typename L::Float value, typename L::Word random,
                                                 Dtype dtype) {
  using Float = typename L::Float;
  using Word = typename L::Word;
  const Word bits = bit_cast<Word>(value);
  const Word magnitude = bits & 0x7FFFFFFFu;
  Word rounded;
  if (dtype == Dtype::kBfloat16) {
    rounded = (magnitude + (random >> 16)) >> 16;
  } else {
    // Adding 2^-14 gives a subnormal the spacing of the smallest normal numbers.
    const Word subnormal =
        bit_cast<Word>(bit_cast<Float>(magnitude) + 0x1p-14f) - kHalfSmallestNormal;
    const Word aligned = magnitude < kHalfSmallestNormal ? subnormal : magnitude - kHalfRebias;
    rounded = (aligned + (random >> 19)) >> 13;
    rounded = rounded > 0x7C00u ? Word{} + 0x7C00u : rounded;
  }
  return magnitude > kFloatInfinity ? Word{} + 0x7FFFu : rounded | (bits >> 31) << 15;
}

// A tie goes away from zero.
template <class L>
CLK_INLINE typename L::Word round_to_nearest(typename L::Float value, Dtype dtype) {
  return round_stochastically<L>(value, typename L::Word{} + 0x80000000u, dtype);
}

}  // namespace clk
