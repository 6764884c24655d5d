// fisher_ascent_ on one chunk.
#pragma once

#include "../common/ascent.h"
#include "simd.h"

namespace clk::CLK_ISA {

using AscentEntry = Entry<kAscentOperands>;

// One Philox call in each lane serves this many elements.
constexpr int kBlock = 4 * kLanes;

// The noise fills the processor's window of instructions, so that it cannot start the next loads
// early by itself. Without prefetching, computing and waiting for memory take turns.
constexpr int kPrefetchBytes = 1024, kCacheLine = 64;

// Updates kBlock elements from `index` on. `position` is their index in the random stream.
template <bool Noisy, bool AllFloat32>
CLK_INLINE void ascend_block(const AscentEntry& entry, int64_t index, int64_t position,
                             const AscentStep& step, const RandomStream& stream) {
  const auto dtype = [&](int operand) { return AllFloat32 ? Dtype::kFloat32 : entry.dtype[operand]; };
  const bool rounds = dtype(kParam) != Dtype::kFloat32;
  Float normal[4];
  Word dither[4] = {};
  if constexpr (Noisy) {
    normals<Simd>(stream, position / 4, lane_numbers(EachLane{}), normal);
    interleave(normal);
  }
  if (rounds) {
    philox<Simd>(stream, Purpose::kRounding, position / 4, lane_numbers(EachLane{}), dither);
    interleave(dither);
  }
  CLK_UNROLL
  for (int k = 0; k < 4; ++k) {
    const auto at = [&](int operand) {
      return entry.data[operand] + (index + k * kLanes) * width_of(dtype(operand));
    };
    if (k * sizeof(Float) % kCacheLine == 0)
      for (int operand : {kParam, kGrad, kFisher, kSaved})
        if (operand != kSaved || entry.data[kSaved])
          __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(at(operand)) + kPrefetchBytes));
    const Float param = load_floats(at(kParam), dtype(kParam));
    const Float grad = load_floats(at(kGrad), dtype(kGrad));
    const Float fisher = load_floats(at(kFisher), dtype(kFisher));
    Float moved;
    if constexpr (Noisy)
      moved = ascend<Simd>(step, param, grad, fisher, normal[k]);
    else
      moved = ascend(step, param, grad, fisher);
    if (rounds) {
      if (entry.data[kSaved]) store(at(kSaved), load<HalfWord>(at(kParam)));
      const Word bits = round_stochastically<Simd>(moved, dither[k], dtype(kParam));
      store(at(kParam), __builtin_convertvector(bits, HalfWord));
    } else {
      if (entry.data[kSaved]) store(at(kSaved), param);
      store(at(kParam), moved);
    }
  }
}

// Arguments come by value, so that the compiler knows that no store can change them.
template <bool Noisy, bool AllFloat32>
static void ascend_span(const AscentEntry entry, const Chunk chunk, const AscentStep step,
                        const RandomStream stream) {
  int64_t index = chunk.begin;
  for (; index + kBlock <= chunk.end; index += kBlock)
    ascend_block<Noisy, AllFloat32>(entry, index, index, step, stream);
  if (index == chunk.end) return;

  // The tail goes through the same code, in a padded copy.
  char padded[kAscentOperands][kBlock * sizeof(float)] = {};
  const auto bytes = [&](int operand) { return (chunk.end - index) * width_of(entry.dtype[operand]); };
  AscentEntry tail = entry;
  tail.data[kSaved] = nullptr;
  for (int operand : {kParam, kGrad, kFisher}) {
    tail.data[operand] = padded[operand];
    memcpy(padded[operand], entry.at(operand, index), bytes(operand));
  }
  if (entry.data[kSaved]) memcpy(entry.at(kSaved, index), padded[kParam], bytes(kParam));
  ascend_block<Noisy, AllFloat32>(tail, 0, index, step, stream);
  memcpy(entry.at(kParam, index), padded[kParam], bytes(kParam));
}

static void ascend_chunk(const AscentEntry& entry, const Chunk& chunk, const AscentStep& step,
                         const RandomStream& stream) {
  const bool noisy = step.noise != 0.0f;
  const auto span = entry.all_float32()
                        ? (noisy ? ascend_span<true, true> : ascend_span<false, true>)
                        : (noisy ? ascend_span<true, false> : ascend_span<false, false>);
  span(entry, chunk, step, stream);
}

}  // namespace clk::CLK_ISA
