// accumulate_squares_: a thread sums its own columns down the rows, so there are no atomics.
#include "../common/squares.h"

#include "packet.cuh"

namespace clk {
namespace {

template <int Width>
__global__ void __launch_bounds__(kMostThreads)
    squares_kernel(const __grid_constant__ Table<kSquaresOperands> table, const int64_t rows) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Entry<kSquaresOperands> entry = table.entries[chunk.entry];
  const Dtype dtype = Width == 4 ? Dtype::kFloat32 : entry.dtype[kValues];
  const int64_t row_bytes = entry.size * width_of(dtype);
  const bool aligned = entry.aligned_to_16_bytes() && row_bytes % 16 == 0;
  for_each_packet<Width>(chunk.begin, chunk.end, aligned, [&](int64_t index, bool whole, int count) {
    auto total = Packet<Width>::load(entry.at(kTotal, index), Dtype::kFloat32, whole, count);
    const char* values = entry.at(kValues, index);
    float sums[Width] = {};
#pragma unroll 4
    for (int64_t row = 0; row < rows; ++row) {
      auto packet = Packet<Width>::load(values + row * row_bytes, dtype, whole, count);
      CLK_UNROLL
      for (int i = 0; i < Width; ++i) {
        const float value = packet.value(i, dtype);
        sums[i] += value * value;
      }
    }
    CLK_UNROLL
    for (int i = 0; i < Width; ++i)
      total.word(i) = bit_cast<uint32_t>(total.value(i, Dtype::kFloat32) + sums[i]);
    total.store(entry.at(kTotal, index), Dtype::kFloat32, whole, count);
  });
}

}  // namespace

void accumulate_squares(const Lists& lists, int64_t rows, const Launch& launch) {
  start_on_lists<kSquaresOperands>(all_float32(lists) ? squares_kernel<4> : squares_kernel<8>,
                                   launch, lists, rows);
}

}  // namespace clk
