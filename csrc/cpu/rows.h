// What the kernels that work a row at a time share. Each takes the rows [begin, end).
#pragma once

#include "kernels.h"
#include "simd.h"

namespace clk::CLK_ISA {

// One row of a matrix. With AllFloat32 the conversions are compiled out.
template <bool AllFloat32>
struct Row {
  const char* data;
  Dtype stored;

  CLK_INLINE Row(const Matrix& matrix, int64_t row)
      : data(matrix.data + row * matrix.row_stride * width_of(matrix.dtype)), stored(matrix.dtype) {}

  template <class... Count>
  CLK_INLINE Float operator()(int64_t column, Count... count) const {
    const Dtype dtype = AllFloat32 ? Dtype::kFloat32 : stored;
    return load_floats(data + column * width_of(dtype), dtype, count...);
  }
};

// Calls work(column) for each whole vector, and work(column, count) for the rest.
template <class T = float, class Work>
CLK_INLINE void for_each_vector(int64_t width, Work work) {
  int64_t column = 0;
  for (; column + kLanesOf<T> <= width; column += kLanesOf<T>) work(column);
  if (column < width) work(column, width - column);
}

// A row of zeros has cosine 0 and gradient 0.
CLK_INLINE float inverse_norm(Float squares) {
  const float sum = sum_lanes(squares);
  return sum == 0.0f ? 0.0f : 1.0f / sqrtf(sum);
}

template <class... Count>
CLK_INLINE Float floats(const float* address, Count... count) {
  return load_floats(address, Dtype::kFloat32, count...);
}

CLK_INLINE float inverse_norm(const Row<true>& row, int64_t width) {
  Float squares[4] = {};  // so that an addition need not wait for the last
  int64_t start = 0;
  for (; start + 4 * kLanes <= width; start += 4 * kLanes) {
    CLK_UNROLL
    for (int k = 0; k < 4; ++k) squares[k] += row(start + k * kLanes) * row(start + k * kLanes);
  }
  for_each_vector(width - start, [&](int64_t column, auto... count) {
    const Float x = row(start + column, count...);
    squares[0] += x * x;
  });
  return inverse_norm((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

static void divide_by_norm_rows(const RowUpdate& task, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const float inverse = inverse_norm(Row<true>(task.features, row), task.width);
    float* values = task.values + row * task.columns;
    for (int64_t column = 0; column < task.columns; ++column) values[column] *= inverse;
  }
}

// From the gradient of x / |x| to the gradient of x.
static void normalize_backward_rows(const RowUpdate& task, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const Row<true> feature(task.features, row);
    float* values = task.values + row * task.columns;
    Float xx = {}, xg = {};
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float x = feature(column, count...);
      xx += x * x;
      xg += x * floats(values + column, count...);
    });
    const float inverse = inverse_norm(xx), along = sum_lanes(xg) * inverse * inverse;
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float gradient = floats(values + column, count...);
      store(values + column, inverse * (gradient - along * feature(column, count...)), count...);
    });
  }
}

}  // namespace clk::CLK_ISA
