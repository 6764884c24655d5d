// fisher_ascent_: one block a chunk, over a whole parameter list.
#include "../common/ascent.h"

#include "packet.cuh"

namespace clk {
namespace {

struct AscentArguments {
  Scalar lr, damping, temperature;
  const uint64_t* rng;
  const float* norms;
  size_t tensors;

  __device__ AscentStep step(uint32_t place) const {
    const float rate = lr.get(), lambda = damping.get(), tau = temperature.get();
    // The host cannot check a value on the device without waiting for it.
    if (!(lambda >= FLT_MIN && tau >= 0.0f)) return {NAN, 0.0f, NAN, false};
    return norms ? normalized_step(rate, lambda, tau, norms[place], norms[tensors + place])
                 : plain_step(rate, lambda, tau);
  }
};

template <int Width>
__device__ inline void ascend_chunk(const Entry<kAscentOperands>& entry, const Chunk& chunk,
                                    const AscentStep& step, const RandomStream& stream) {
  const auto dtype = [&](int operand) { return Width == 4 ? Dtype::kFloat32 : entry.dtype[operand]; };
  const bool rounds = dtype(kParam) != Dtype::kFloat32, noisy = step.noise != 0.0f;
  const auto update = [&](int64_t index, bool whole, int count) {
    const auto at = [&](int operand) { return entry.data[operand] + index * width_of(dtype(operand)); };
    auto param = Packet<Width>::load(at(kParam), dtype(kParam), whole, count);
    auto grad = Packet<Width>::load(at(kGrad), dtype(kGrad), whole, count);
    auto fisher = Packet<Width>::load(at(kFisher), dtype(kFisher), whole, count);
    Packet<Width> moved{};
    CLK_UNROLL
    for (int group = 0; group < Width / 4; ++group) {
      float normal[4] = {};
      uint32_t dither[4] = {};
      if (noisy) normals<OneLane>(stream, uint64_t(index) / 4 + group, 0, normal);
      if (rounds) philox<OneLane>(stream, Purpose::kRounding, uint64_t(index) / 4 + group, 0, dither);
      CLK_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int i = 4 * group + k;
        // Also without noise: the reciprocal root is one instruction, and a division is a call.
        const float value =
            ascend<OneLane>(step, param.value(i, dtype(kParam)), grad.value(i, dtype(kGrad)),
                            fisher.value(i, dtype(kFisher)), normal[k]);
        if (rounds)
          moved.set_half(i, round_stochastically<OneLane>(value, dither[k], dtype(kParam)));
        else
          moved.word(i) = bit_cast<uint32_t>(value);
      }
    }
    if (entry.data[kSaved]) param.store(at(kSaved), dtype(kParam), whole, count);
    moved.store(at(kParam), dtype(kParam), whole, count);
  };
  for_each_packet<Width>(chunk.begin, chunk.end, entry.aligned_to_16_bytes(), update);
}

// Lists of fp32 alone get their own kernel, whose few registers leave room for more blocks.
template <int Width>
__global__ void __launch_bounds__(kMostThreads, 1)
    ascent_kernel(const __grid_constant__ Table<kAscentOperands> table,
                  const AscentArguments arguments) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Entry<kAscentOperands> entry = table.entries[chunk.entry];
  ascend_chunk<Width>(entry, chunk, arguments.step(entry.place),
                      {arguments.rng[0], arguments.rng[1], entry.place});
}

}  // namespace

void fisher_ascent(const Lists& lists, ScalarArgument lr, ScalarArgument damping,
                   ScalarArgument temperature, uintptr_t rng, uintptr_t norms, const Launch& launch) {
  uint64_t* state = reinterpret_cast<uint64_t*>(rng);
  const AscentArguments arguments = {
      lr, damping, temperature, state, reinterpret_cast<const float*>(norms), std::get<2>(lists).size()};
  start_on_lists<kAscentOperands>(all_float32(lists) ? ascent_kernel<4> : ascent_kernel<8>, launch,
                                  lists, arguments);
  advance(state + 1, 1, launch);
}

}  // namespace clk
