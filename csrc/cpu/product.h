// Many rows times a small matrix that stays in the cache. BLAS would first copy all of the rows,
// and whatever reads them next would fetch them from memory again.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

// As many sums as the registers hold, beside one row of the matrix and a broadcast value.
constexpr int kTileRows = kLanes == 16 ? 8 : 6, kTileVectors = kLanes == 16 ? 3 : 2;

template <int Vectors>
static void product_tile(const PanelProduct& task, int64_t top, int64_t last, int64_t column,
                         int64_t coming) {
  const float *rows[kTileRows], *columns[Vectors];
  for (int r = 0; r < kTileRows; ++r)  // past the end, the last row is computed again
    rows[r] = task.left + lesser(top + r, last) * task.left_stride;
  for (int v = 0; v < Vectors; ++v) {
    const int64_t own = column + v * kLanes;
    columns[v] = task.panels + own / kPanel * task.depth * kPanel + own % kPanel;
  }
  // Meanwhile two of the rows to come are fetched, from the row `coming` on.
  const uintptr_t next = uintptr_t(task.left) + sizeof(float) * task.left_stride * coming;
  Float sums[kTileRows][Vectors] = {};
  const auto step = [&](int64_t k) __attribute__((always_inline)) {
    Float right[Vectors];
    CLK_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = floats(columns[v] + k * kPanel);
    CLK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      CLK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += rows[r][k] * right[v];
    }
  };
  int64_t k = 0;
  for (; k + 8 <= task.depth; k += 8) {
    __builtin_prefetch(reinterpret_cast<const char*>(next + 2 * sizeof(float) * k), 0, 2);
    CLK_UNROLL
    for (int offset = 0; offset < 8; ++offset) step(k + offset);
  }
  for (; k < task.depth; ++k) step(k);
  CLK_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    CLK_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(task.out + lesser(top + r, last) * task.columns + column + v * kLanes, sums[r][v]);
  }
}

// Columns outermost, so that the rows and a tile's panels fit in the cache together.
static void product_rows(const PanelProduct& task, int64_t begin, int64_t end) {
  for (int64_t column = 0; column < task.columns;) {
    const int64_t left = (task.columns - column) / kLanes;
    // Two tiles of two are quicker than one of three and one of one.
    const int64_t vectors = left == 4 ? 2 : lesser<int64_t>(left, kTileVectors);
    const auto tile = vectors == 1 ? product_tile<1>
                      : vectors == 2 ? product_tile<2> : product_tile<kTileVectors>;
    const int64_t ahead = end - begin + (end - begin) * column / task.columns;
    for (int64_t top = begin; top < end; top += kTileRows)
      tile(task, top, end - 1, column, begin + ahead + (top - begin) / kTileRows * 2);
    column += vectors * kLanes;
  }
}

CLK_INLINE void transpose(Float (&square)[kLanes]) {
  CLK_UNROLL
  for (int pass = 1; pass < kLanes; pass *= 2) {
    Float zipped[kLanes];
    CLK_UNROLL
    for (int row = 0; row < kLanes / 2; ++row) {
      zipped[2 * row] = zip<0>(square[row], square[row + kLanes / 2], EachLane{});
      zipped[2 * row + 1] = zip<kLanes / 2>(square[row], square[row + kLanes / 2], EachLane{});
    }
    CLK_UNROLL
    for (int row = 0; row < kLanes; ++row) square[row] = zipped[row];
  }
}

// Lays out the transpose of a matrix [rows, depth], which `load(row, k)` reads a vector at a time.
// The panels are [begin, end), and past the matrix's end they repeat its last row.
template <class Load>
CLK_INLINE void transposed_panels(float* panels, int64_t rows, int64_t depth, int64_t begin,
                                  int64_t end, Load load) {
  for (int64_t column = begin * kPanel; column < end * kPanel; column += kLanes) {
    float* out = panels + column / kPanel * depth * kPanel + column % kPanel;
    for_each_vector(depth, [&](int64_t k, auto... count) {
      Float square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = load(lesser(column + lane, rows - 1), k, count...);
      transpose(square);
      for (int row = 0; row < lesser<int64_t>(kLanes, depth - k); ++row)
        store(out + (k + row) * kPanel, square[row]);
    });
  }
}

// Lays out the differences of [classes, 2, depth] dense weights.
static void difference_panels(const DifferencePanels& task, int64_t begin, int64_t end) {
  const auto difference = [&](int64_t row, int64_t k, auto... count) {
    const float* inside = task.weight + 2 * row * task.depth + k;
    return floats(inside, count...) - floats(inside + task.depth, count...);
  };
  transposed_panels(task.panels, task.classes, task.depth, begin, end, difference);
}

}  // namespace clk::CLK_ISA
