// Winograd's F(4, 3): four outputs of a three-tap filter from six products in place of twelve.
// Applied to both axes, a *tile* of 4 × 4 output pixels is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, where d is its
// *patch* of 6 × 6 input pixels and g the filter. The 36 factors are the tile's *points*.
// Each lane is a channel.
#pragma once

#include "simd.h"

namespace clk::CLK_ISA::winograd {

constexpr int kTile = 4, kPatch = 6, kPoints = kPatch * kPatch;

// The polynomials are evaluated at 0, ±a, ±b and infinity. These values round several times less
// than the usual 1 and 2, at the same cost.
constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float kAtZero = 1 / (a2 * b2), kAtA = 1 / (2 * a2 * (a2 - b2)), kAtB = 1 / (2 * b2 * (b2 - a2));

// Bᵀ
struct PatchToPoints {
  static constexpr int kFrom = kPatch, kTo = kPatch;
  static CLK_INLINE void apply(const Float (&d)[kFrom], Float (&p)[kTo]) {
    const Float even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1];
    const Float even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
    p[0] = a2 * b2 * d[0] + (d[4] - (a2 + b2) * d[2]);
    p[1] = even_a + a * odd_a, p[2] = even_a - a * odd_a;
    p[3] = even_b + b * odd_b, p[4] = even_b - b * odd_b;
    p[5] = a2 * b2 * d[1] + (d[5] - (a2 + b2) * d[3]);
  }
};

// G
struct FilterToPoints {
  static constexpr int kFrom = 3, kTo = kPatch;
  static CLK_INLINE void apply(const Float (&g)[kFrom], Float (&p)[kTo]) {
    const Float even_a = kAtA * g[0] + kAtA * a2 * g[2], even_b = kAtB * g[0] + kAtB * b2 * g[2];
    p[0] = kAtZero * g[0];
    p[1] = even_a + kAtA * a * g[1], p[2] = even_a - kAtA * a * g[1];
    p[3] = even_b + kAtB * b * g[1], p[4] = even_b - kAtB * b * g[1];
    p[5] = g[2];
  }
};

// Aᵀ
struct PointsToTile {
  static constexpr int kFrom = kPatch, kTo = kTile;
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&y)[kTo]) {
    const Float even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    y[0] = p[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a2 * even_a + b2 * even_b;
    y[3] = a2 * a * odd_a + (b2 * b * odd_b + p[5]);
  }
};

// A, which takes the output's gradient to that of the points.
struct TileToPoints {
  static constexpr int kFrom = kTile, kTo = kPatch;
  static CLK_INLINE void apply(const Float (&y)[kFrom], Float (&p)[kTo]) {
    const Float even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3];
    const Float even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
    p[0] = y[0];
    p[1] = even_a + a * odd_a, p[2] = even_a - a * odd_a;
    p[3] = even_b + b * odd_b, p[4] = even_b - b * odd_b;
    p[5] = y[3];
  }
};

// Gᵀ, which takes the gradient of the filter's points to that of the filter.
struct PointsToFilter {
  static constexpr int kFrom = kPatch, kTo = 3;
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&g)[kTo]) {
    const Float even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    g[0] = kAtZero * p[0] + kAtA * even_a + kAtB * even_b;
    g[1] = kAtA * a * odd_a + kAtB * b * odd_b;
    g[2] = kAtA * a2 * even_a + (kAtB * b2 * even_b + p[5]);
  }
};

// Applies a transform to both axes of a square. It calls read(row, column) and then
// write(row, column, value).
template <class Transform, class Read, class Write>
CLK_INLINE void on_both_axes(Read read, Write write) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  Float halfway[kTo][kFrom], from[kFrom], to[kTo];
  CLK_UNROLL
  for (int row = 0; row < kFrom; ++row) {
    CLK_UNROLL
    for (int column = 0; column < kFrom; ++column) from[column] = read(row, column);
    Transform::apply(from, to);
    CLK_UNROLL
    for (int column = 0; column < kTo; ++column) halfway[column][row] = to[column];
  }
  CLK_UNROLL
  for (int column = 0; column < kTo; ++column) {
    Transform::apply(halfway[column], to);
    CLK_UNROLL
    for (int row = 0; row < kTo; ++row) write(row, column, to[row]);
  }
}

}  // namespace clk::CLK_ISA::winograd
