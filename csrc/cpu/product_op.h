// Host side: spreads matrix products and transpositions over threads.
#pragma once

#include "row_ops.h"

namespace clk {

// A matrix as Python passes it: the address, and the strides of its rows and of its columns.
using StridedArgument = std::tuple<uintptr_t, int64_t, int64_t>;

// Waking the other threads costs more than they save on fewer multiplications than this.
constexpr int64_t kLeastSharedWork = 1 << 20;

template <class T>
void multiply_on_threads(void (*kernel)(const Product<T>&), const Product<T>& task, int threads) {
  if (task.rows * task.depth * task.columns < kLeastSharedWork) threads = 1;
  // Each thread takes one cell of a grid. It lays out its columns and streams its rows, which costs
  // about as much as so many more rows and columns would.
  constexpr int64_t kLayingOut = 24, kStreaming = 8;
  int64_t height = 0, width = 0;
  for (int across = 1; across <= threads; ++across) {
    const int64_t rows = divide_up(task.rows, threads / across);
    const int64_t columns = round_up(divide_up(task.columns, across), kMostLanes);
    if (!height || (rows + kLayingOut) * (columns + kStreaming) < (height + kLayingOut) * (width + kStreaming))
      height = rows, width = columns;
  }
  const int64_t across = divide_up(task.columns, width), cells = divide_up(task.rows, height) * across;
#pragma omp parallel for schedule(static, 1) num_threads(threads) if (cells > 1)
  for (int64_t cell = 0; cell < cells; ++cell) {
    const int64_t top = cell / across * height, first = cell % across * width;
    kernel(task.part(top, lesser(height, task.rows - top), first, lesser(width, task.columns - first)));
  }
}

// out = scale × left × right + addend. No size is 0. The addend may be null, or `out` itself.
inline void product(bool is_double, StridedArgument left, StridedArgument right, uintptr_t out,
                    int64_t out_stride, int64_t rows, int64_t depth, int64_t columns, uintptr_t addend,
                    int64_t addend_stride, double scale, int threads) {
  if (addend != out) expect_result(out, rows * columns * (is_double ? 8 : 4));
  const auto run = [&](auto kernel, auto zero) {
    using T = decltype(zero);
    const auto strided = [](const StridedArgument& matrix) {
      return Strided<const T>{at<T>(std::get<0>(matrix)), std::get<1>(matrix), std::get<2>(matrix)};
    };
    multiply_on_threads<T>(kernel, {strided(left), strided(right), at<T>(out), rows, depth, columns,
                                    out_stride, at<T>(addend), addend_stride, T(scale)}, threads);
  };
  is_double ? run(active->multiply_doubles, 0.0) : run(active->multiply_floats, 0.0f);
}

// From dense [count, rows, columns] to dense [count, columns, rows].
inline void transpose(uintptr_t from, uintptr_t to, int64_t count, int64_t rows, int64_t columns,
                      [[maybe_unused]] int threads) {
  // A square of this side is read and written within the first-level cache.
  constexpr int64_t kSide = 64;
  expect_result(to, count * rows * columns * 4);
  const int64_t down = divide_up(rows, kSide), across = divide_up(columns, kSide);
#pragma omp parallel for schedule(static) num_threads(threads) if (count * rows * columns > kChunkSize)
  for (int64_t index = 0; index < count * down * across; ++index) {
    const int64_t start = index / (down * across) * rows * columns;
    const int64_t top = index / across % down * kSide, first = index % across * kSide;
    active->transpose(at(from) + start + top * columns + first, columns, lesser(kSide, rows - top),
                      lesser(kSide, columns - first), at(to) + start + first * rows + top, rows);
  }
}

}  // namespace clk
