// Winograd's fast filters. F(4, 3) gives four outputs of three taps from six products in place of
// twelve. Applied to both axes, a *tile* of output pixels is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, where d is
// its *patch* of input pixels and g the filter. The factors of the products are the *points*.
// Each lane is a channel.
#pragma once

#include "simd.h"

namespace clk::CLK_ISA::winograd {

// A transform takes kFrom values to kTo. One that reads or writes an image does so every kStep
// pixels, starting kMargin pixels early.
template <int From, int To, int Step = 0, int Margin = 0>
struct Transform {
  static constexpr int kFrom = From, kTo = To, kStep = Step, kMargin = Margin;
};

namespace dense {

// The polynomials are evaluated at 0, ±a, ±b and infinity. These values round several times less
// than the usual 1 and 2, at the same cost.
constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float kAtZero = 1 / (a2 * b2), kAtA = 1 / (2 * a2 * (a2 - b2)), kAtB = 1 / (2 * b2 * (b2 - a2));

// Bᵀ
struct PatchToPoints : Transform<6, 6, 4, 1> {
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
struct FilterToPoints : Transform<3, 6> {
  static CLK_INLINE void apply(const Float (&g)[kFrom], Float (&p)[kTo]) {
    const Float even_a = kAtA * g[0] + kAtA * a2 * g[2], even_b = kAtB * g[0] + kAtB * b2 * g[2];
    p[0] = kAtZero * g[0];
    p[1] = even_a + kAtA * a * g[1], p[2] = even_a - kAtA * a * g[1];
    p[3] = even_b + kAtB * b * g[1], p[4] = even_b - kAtB * b * g[1];
    p[5] = g[2];
  }
};

// Aᵀ
struct PointsToTile : Transform<6, 4, 4> {
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&y)[kTo]) {
    const Float even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    y[0] = p[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a2 * even_a + b2 * even_b;
    y[3] = a2 * a * odd_a + (b2 * b * odd_b + p[5]);
  }
};

// A, which takes the output's gradient to that of the points.
struct TileToPoints : Transform<4, 6, 4> {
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
struct PointsToFilter : Transform<6, 3> {
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&g)[kTo]) {
    const Float even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    g[0] = kAtZero * p[0] + kAtA * even_a + kAtB * even_b;
    g[1] = kAtA * a * odd_a + kAtB * b * odd_b;
    g[2] = kAtA * a2 * even_a + (kAtB * b2 * even_b + p[5]);
  }
};

}  // namespace dense

// At a stride of 2, the outer taps meet every second pixel, which is F(4, 2) at 0, 1, −1, 2 and
// infinity. The middle tap takes four plain products. That makes nine points in place of twelve, of
// which the last four share one point of the filter.
namespace strided {

CLK_INLINE void five_to_points(Float d0, Float d1, Float d2, Float d3, Float d4, Float* p) {
  p[3] = d3 - d1;
  p[0] = p[3] - 2.0f * (d2 - d0);
  p[1] = d3 - d2 - 2.0f * d1, p[2] = d3 - 3.0f * d2 + 2.0f * d1;
  p[4] = d4 - d2 - 2.0f * p[3];
}

CLK_INLINE void points_to_four(const Float* p, Float& y0, Float& y1, Float& y2, Float& y3) {
  const Float even = p[1] + p[2], odd = p[1] - p[2];
  y0 = p[0] + even + p[3], y1 = odd + 2.0f * p[3], y2 = even + 4.0f * p[3], y3 = odd + 8.0f * p[3] + p[4];
}

struct PatchToPoints : Transform<9, 9, 8, 1> {
  static CLK_INLINE void apply(const Float (&d)[kFrom], Float (&p)[kTo]) {
    five_to_points(d[0], d[2], d[4], d[6], d[8], p);
    p[5] = d[1], p[6] = d[3], p[7] = d[5], p[8] = d[7];
  }
};

struct FilterToPoints : Transform<3, 6> {
  static CLK_INLINE void apply(const Float (&g)[kFrom], Float (&p)[kTo]) {
    p[0] = 0.5f * g[0], p[1] = -0.5f * (g[0] + g[2]), p[2] = (g[2] - g[0]) * (1.0f / 6);
    p[3] = (g[0] + 2.0f * g[2]) * (1.0f / 6), p[4] = g[2], p[5] = g[1];
  }
};

struct PointsToTile : Transform<9, 4, 4> {
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&y)[kTo]) {
    points_to_four(p, y[0], y[1], y[2], y[3]);
    y[0] += p[5], y[1] += p[6], y[2] += p[7], y[3] += p[8];
  }
};

struct TileToPoints : Transform<4, 9, 4> {
  static CLK_INLINE void apply(const Float (&y)[kFrom], Float (&p)[kTo]) {
    const Float even = y[0] + y[2], odd = y[1] + y[3];
    p[0] = y[0], p[1] = even + odd, p[2] = even - odd;
    p[3] = y[0] + 2.0f * y[1] + 4.0f * y[2] + 8.0f * y[3], p[4] = y[3];
    p[5] = y[0], p[6] = y[1], p[7] = y[2], p[8] = y[3];
  }
};

struct PointsToFilter : Transform<6, 3> {
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&g)[kTo]) {
    g[0] = 0.5f * (p[0] - p[1]) + (p[3] - p[2]) * (1.0f / 6);
    g[1] = p[5];
    g[2] = p[4] - 0.5f * p[1] + (p[2] + 2.0f * p[3]) * (1.0f / 6);
  }
};

// For the input's gradient, the outer taps make the odd pixels and the middle tap the even ones.
struct GradientToPoints : Transform<5, 9, 4> {
  static CLK_INLINE void apply(const Float (&d)[kFrom], Float (&p)[kTo]) {
    five_to_points(d[0], d[1], d[2], d[3], d[4], p);
    p[5] = d[0], p[6] = d[1], p[7] = d[2], p[8] = d[3];
  }
};

struct PointsToGradient : Transform<9, 8, 8> {
  static CLK_INLINE void apply(const Float (&p)[kFrom], Float (&y)[kTo]) {
    points_to_four(p, y[1], y[3], y[5], y[7]);
    y[0] = p[5], y[2] = p[6], y[4] = p[7], y[6] = p[8];
  }
};

}  // namespace strided

constexpr int kFilterSide = 6, kFilterPoints = kFilterSide * kFilterSide;

// The filter's point that belongs to one of `side` × `side` points.
CLK_INLINE int filter_point(int point, int side) {
  return lesser(point / side, kFilterSide - 1) * kFilterSide + lesser(point % side, kFilterSide - 1);
}

// Applies a transform to both axes of a square. It calls read(row, column) row by row, and then
// write(row, column, value) column by column.
template <class Each, class Read, class Write>
CLK_INLINE void on_both_axes(Read read, Write write) {
  constexpr int kFrom = Each::kFrom, kTo = Each::kTo;
  Float halfway[kTo][kFrom], from[kFrom], to[kTo];
  CLK_UNROLL
  for (int row = 0; row < kFrom; ++row) {
    CLK_UNROLL
    for (int column = 0; column < kFrom; ++column) from[column] = read(row, column);
    Each::apply(from, to);
    CLK_UNROLL
    for (int column = 0; column < kTo; ++column) halfway[column][row] = to[column];
  }
  CLK_UNROLL
  for (int column = 0; column < kTo; ++column) {
    Each::apply(halfway[column], to);
    CLK_UNROLL
    for (int row = 0; row < kTo; ++row) write(row, column, to[row]);
  }
}

}  // namespace clk::CLK_ISA::winograd
