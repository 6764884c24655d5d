// The quadratic penalty: one block a chunk. Each thread leaves its own partial sum.
#include "../common/penalty.h"

#include "packet.cuh"

namespace clk {
namespace {

template <int Width>
__global__ void __launch_bounds__(kMostThreads, 1)
    penalty_kernel(const __grid_constant__ Table<kPenaltyOperands> table, float* partials,
                   const Scalar weight, const bool adds) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Entry<kPenaltyOperands> entry = table.entries[chunk.entry];
  const auto dtype = [&](int operand) { return Width == 4 ? Dtype::kFloat32 : entry.dtype[operand]; };
  const float scale = weight.get();
  const bool writes = entry.data[kGradient];
  float sum = 0.0f;
  const auto penalize = [&](int64_t index, bool whole, int count) {
    const auto at = [&](int operand) { return entry.data[operand] + index * width_of(dtype(operand)); };
    const auto load = [&](int operand) {
      return Packet<Width>::load(at(operand), dtype(operand), whole, count);
    };
    auto param = load(kWeights), anchor = load(kAnchor), fisher = load(kCurvature);
    Packet<Width> before{}, after{};
    if (writes && adds) before = load(kGradient);
    CLK_UNROLL
    for (int i = 0; i < Width; ++i) {
      const float moved = param.value(i, dtype(kWeights)) - anchor.value(i, dtype(kAnchor));
      const float pull = fisher.value(i, dtype(kCurvature)) * moved;
      sum += pull * moved;
      after.set(i, before.value(i, dtype(kGradient)) + 2.0f * scale * pull, dtype(kGradient));
    }
    if (writes) after.store(at(kGradient), dtype(kGradient), whole, count);
  };
  for_each_packet<Width>(chunk.begin, chunk.end, entry.aligned_to_16_bytes(), penalize);
  partials[int64_t(blockIdx.x) * blockDim.x + threadIdx.x] = scale * sum;
}

}  // namespace

void quadratic_penalty(const Lists& lists, ScalarArgument weight, bool adds, uintptr_t partials,
                       const Launch& launch) {
  start_summing<kPenaltyOperands>(all_float32(lists) ? penalty_kernel<4> : penalty_kernel<8>, launch,
                                  lists, reinterpret_cast<float*>(partials), Scalar(weight), adds);
}

}  // namespace clk
