// Philox4x32-10 (Salmon et al., 2011) and Box-Muller. The counter layout is API: see docs/ops.md.
#pragma once

#include "lanes.h"

namespace clk {

enum class Purpose : uint32_t { kNoise = 0, kRounding = 1 };

// The random numbers of one tensor in one call.
struct RandomStream {
  uint64_t seed;
  uint64_t offset;
  uint32_t place;
};

// Four words for the elements 4g to 4g + 3, where g is `group` plus each lane's own number.
// `group` is a multiple of the lane count, so that sum never carries into the next word.
template <class L>
CLK_INLINE void philox(const RandomStream& stream, Purpose purpose, uint64_t group,
                       typename L::Word lane, typename L::Word (&x)[4]) {
  using Word = typename L::Word;
  x[0] = lane + uint32_t(group);
  x[1] = Word{} + (uint32_t(group >> 32) | stream.place << 8 | uint32_t(purpose) << 31);
  x[2] = Word{} + uint32_t(stream.offset);
  x[3] = Word{} + uint32_t(stream.offset >> 32);
  uint32_t key0 = uint32_t(stream.seed), key1 = uint32_t(stream.seed >> 32);
  CLK_UNROLL
  for (int round = 0; round < 10; ++round) {
    Word high0, low0, high1, low1;
    L::multiply_wide(x[0], 0xD2511F53u, high0, low0);
    L::multiply_wide(x[2], 0xCD9E8D57u, high1, low1);
    x[0] = high1 ^ x[1] ^ key0;
    x[1] = low1;
    x[2] = high0 ^ x[3] ^ key1;
    x[3] = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

template <class Float>
CLK_INLINE Float polynomial(Float, float constant) {
  return Float{} + constant;
}

template <class Float, class... Higher>
CLK_INLINE Float polynomial(Float x, float constant, Higher... higher) {
  return polynomial(x, higher...) * x + constant;
}

// The polynomials below are Chebyshev interpolants, each within 7e-8. The GPU uses them too: its
// fast logarithm loses the small radii, and this way host emulation tests the maths that ships.

// -2 ln u, for u in (0, 1].
template <class L>
CLK_INLINE typename L::Float squared_radius(typename L::Float u) {
  using Float = typename L::Float;
  constexpr uint32_t kRootHalf = 0x3F3504F3u;
  // u = (1 + f) 2^exponent, with 1 + f in [sqrt(1/2), sqrt(2)).
  const auto shifted = bit_cast<typename L::Word>(u) + (0x3F800000u - kRootHalf);
  const Float exponent = L::from_signed((shifted >> 23) - 127u);
  const Float f = bit_cast<Float>((shifted & 0x007FFFFFu) + kRootHalf) - 1.0f;
  return exponent * -1.38629436f +
         f * polynomial(f, -1.99999995f, 0.999999928f, -0.666683866f, 0.500027044f, -0.399118667f,
                        0.331559858f, -0.299548026f, 0.285385164f, -0.170666261f);
}

template <class L>
CLK_INLINE void box_muller(typename L::Word first, typename L::Word second,
                           typename L::Float& cosine, typename L::Float& sine) {
  using Float = typename L::Float;
  const Float radius = L::sqrt(squared_radius<L>(L::from_signed((first >> 8) + 1u) * 0x1p-24f));
  // The nearest half turn becomes a sign; what is left of the angle lies in [-pi/2, pi/2).
  const auto sign = (second + 0x40000000u) & 0x80000000u;
  const Float signed_radius = bit_cast<Float>(bit_cast<typename L::Word>(radius) ^ sign);
  const Float angle = L::from_signed((second & 0xFFFFFF00u) << 1) * (3.14159265f * 0x1p-32f);
  const Float square = angle * angle;
  cosine = signed_radius * polynomial(square, 0.999999953f, -0.499999048f, 0.0416635732f,
                                      -0.00138536295f, 2.31524167e-05f);
  sine = signed_radius * angle *
         polynomial(square, 1.0f, -0.166666579f, 0.00833305017f, -0.000198090174f, 2.60510763e-06f);
}

template <class L>
CLK_INLINE void normals(const RandomStream& stream, uint64_t group, typename L::Word lane,
                        typename L::Float (&z)[4]) {
  typename L::Word x[4];
  philox<L>(stream, Purpose::kNoise, group, lane, x);
  box_muller<L>(x[0], x[1], z[0], z[1]);
  box_muller<L>(x[2], x[3], z[2], z[3]);
}

}  // namespace clk
