// Sums of squares on one chunk: down the rows (accumulate_squares_), and along a tensor (norms).
#pragma once

#include "../common/squares.h"
#include "elements.h"

namespace clk::CLK_ISA {

// In float64, because the square of a small gradient underflows in fp32.
static double sum_of_squares(const char* data, Dtype dtype, int64_t count) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  Doubles sums = {};
  for (int64_t index = 0; index < count; index += kLanes) {
    const char* address = data + index * width_of(dtype);
    const Float x = index + kLanes <= count ? load_floats(address, dtype)
                                            : load_floats(address, dtype, count - index);
    const Doubles wide = __builtin_convertvector(x, Doubles);
    sums += wide * wide;
  }
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

template <bool AllFloat32>
static void squares_span(const Entry<kSquaresOperands>& entry, const Chunk& chunk, int64_t rows) {
  // Each row read at once is one more stream for the hardware prefetcher to follow.
  constexpr int64_t kRowsAtOnce = 8;
  const Dtype dtype = AllFloat32 ? Dtype::kFloat32 : entry.dtype[kValues];
  const int64_t row_bytes = entry.size * width_of(dtype);
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t height = lesser(kRowsAtOnce, rows - first);
    float* total = reinterpret_cast<float*>(entry.at(kTotal, chunk.begin));
    char* values = entry.at(kValues, first * entry.size + chunk.begin);
    const auto column_sums = [&](auto... count) {
      Float sums = {};
      for (int64_t row = 0; row < height; ++row) {
        const Span<AllFloat32> span(values + row * row_bytes, dtype);
        span.prefetch(0);
        const Float x = span(0, count...);
        sums += x * x;
      }
      return sums;
    };
    int64_t left = chunk.end - chunk.begin;
    for (; left >= kLanes; left -= kLanes, total += kLanes, values += kLanes * width_of(dtype))
      store(total, load<Float>(total) + column_sums());
    if (left == 0) continue;
    const Float sums = column_sums(left);
    for (int lane = 0; lane < left; ++lane) total[lane] += sums[lane];
  }
}

static void accumulate_squares_chunk(const Entry<kSquaresOperands>& entry, const Chunk& chunk,
                                     int64_t rows) {
  (entry.all_float32() ? squares_span<true> : squares_span<false>)(entry, chunk, rows);
}

}  // namespace clk::CLK_ISA
