// K − (K Qᵀ) Q for a few keys at a time, so that neither product's result leaves the cache.
#pragma once

#include "product.h"

namespace clk::CLK_ISA {

// Lays out kPanel rows of the basis for each of the panels [begin, end), once for each product.
static void basis_panels(const Projection& task, int64_t begin, int64_t end) {
  const int64_t rank = task.rank, width = task.width;
  transposed_panels(task.transposed, rank, width, begin, end, [&](int64_t row, int64_t k, auto... count) {
    return floats(task.basis + row * width + k, count...);
  });
  for (int64_t column = 0; column < whole_panels(width); column += kLanes) {
    float* out = task.upright + column / kPanel * rank * kPanel + column % kPanel;
    for (int64_t row = begin * kPanel; row < lesser(end * kPanel, rank); ++row) {
      const int64_t first = lesser(column, width), left = width - first;
      const float* values = task.basis + row * width + first;
      store(out + row * kPanel, left >= kLanes ? floats(values) : floats(values, left));
    }
  }
}

// `room` holds whole_panels(rank) + whole_panels(width) floats for each of the rows.
static void project_rows(const Projection& task, int64_t begin, int64_t end, float* room) {
  const int64_t rows = end - begin, rank = whole_panels(task.rank), width = whole_panels(task.width);
  const float* keys = task.keys + begin * task.key_stride;
  float *shares = room, *inside = room + rows * rank;
  product_rows({keys, task.transposed, task.key_stride, task.width, rank, shares}, 0, rows);
  product_rows({shares, task.upright, rank, task.rank, width, inside}, 0, rows);
  for (int64_t row = 0; row < rows; ++row)
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float key = floats(keys + row * task.key_stride + column, count...);
      store(task.out + (begin + row) * task.width + column,
            key - floats(inside + row * width + column), count...);
    });
}

}  // namespace clk::CLK_ISA
