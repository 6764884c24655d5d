// Dot products and the scaled add: one block a chunk. Each thread leaves its own partial sums.
#include "../common/dots.h"

#include "packet.cuh"

namespace clk {
namespace {

template <int Side, int Width>
__global__ void __launch_bounds__(Side == 1 ? kMostThreads : kMostThreads / 2, 1)
    dots_kernel(const __grid_constant__ Table<2 * Side> table, Dots<Side>* partials) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Entry<2 * Side> entry = table.entries[chunk.entry];
  const auto dtype = [&](int operand) { return Width == 4 ? Dtype::kFloat32 : entry.dtype[operand]; };
  Dots<Side> dots{};
  const auto multiply = [&](int64_t index, bool whole, int count) {
    Packet<Width> packets[2 * Side] = {};
    CLK_UNROLL
    for (int k = 0; k < 2 * Side; ++k)
      if (Side == 1 || entry.data[k])
        packets[k] =
            Packet<Width>::load(entry.data[k] + index * width_of(dtype(k)), dtype(k), whole, count);
    CLK_UNROLL
    for (int element = 0; element < Width; ++element) {
      double values[2 * Side];
      CLK_UNROLL
      for (int k = 0; k < 2 * Side; ++k) values[k] = packets[k].value(element, dtype(k));
      CLK_UNROLL
      for (int pair = 0; pair < Side * Side; ++pair)
        dots.sum[pair / Side][pair % Side] += values[pair / Side] * values[Side + pair % Side];
    }
  };
  for_each_packet<Width>(chunk.begin, chunk.end, entry.aligned_to_16_bytes(), multiply);
  partials[int64_t(blockIdx.x) * blockDim.x + threadIdx.x] = dots;
}

template <int Side>
void start_dots(const Lists& lists, uintptr_t partials, const Launch& launch) {
  start_summing<2 * Side>(all_float32(lists) ? dots_kernel<Side, 4> : dots_kernel<Side, 8>, launch,
                          lists, reinterpret_cast<Dots<Side>*>(partials));
}

template <int Width>
__global__ void __launch_bounds__(kMostThreads, 1)
    add_kernel(const __grid_constant__ Table<kAddOperands> table, const Scalar alpha) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Entry<kAddOperands> entry = table.entries[chunk.entry];
  const auto dtype = [&](int operand) { return Width == 4 ? Dtype::kFloat32 : entry.dtype[operand]; };
  const float scale = alpha.get();
  const auto add = [&](int64_t index, bool whole, int count) {
    const auto at = [&](int operand) { return entry.data[operand] + index * width_of(dtype(operand)); };
    auto before = Packet<Width>::load(at(kSum), dtype(kSum), whole, count);
    auto addend = Packet<Width>::load(at(kAddend), dtype(kAddend), whole, count);
    Packet<Width> after{};
    CLK_UNROLL
    for (int i = 0; i < Width; ++i)
      after.set(i, before.value(i, dtype(kSum)) + scale * addend.value(i, dtype(kAddend)), dtype(kSum));
    after.store(at(kSum), dtype(kSum), whole, count);
  };
  for_each_packet<Width>(chunk.begin, chunk.end, entry.aligned_to_16_bytes(), add);
}

}  // namespace

void dots(const Lists& lists, uintptr_t partials, const Launch& launch) {
  (std::get<0>(lists).size() == 2 ? start_dots<1> : start_dots<kGramSide>)(lists, partials, launch);
}

void multi_add(const Lists& lists, ScalarArgument alpha, const Launch& launch) {
  start_on_lists<kAddOperands>(all_float32(lists) ? add_kernel<4> : add_kernel<8>, launch, lists,
                               Scalar(alpha));
}

}  // namespace clk
