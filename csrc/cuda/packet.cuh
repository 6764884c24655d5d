// A thread's run of consecutive elements, moved 16 bytes at a time where that is possible.
#pragma once

#include "../common/dtypes.h"
#include "launch.cuh"

namespace clk {

struct alignas(16) Quad {
  uint32_t word[4];
};

// `Width` is 4 for fp32 alone, or 8 where a 16-bit operand must fill its 16 bytes too.
// Loading is kept apart from converting, so that all of a thread's loads are in flight together.
template <int Width>
struct Packet {
  Quad quad[Width / 4];

  CLK_INLINE uint32_t& word(int index) { return quad[index / 4].word[index % 4]; }

  // `whole` promises Width elements at an aligned address. Else `count` are moved one by one.
  static CLK_INLINE Packet load(const char* address, Dtype dtype, bool whole, int count) {
    Packet packet{};
    if (whole) {
      packet.quad[0] = reinterpret_cast<const Quad*>(address)[0];
      if constexpr (Width == 8)
        if (dtype == Dtype::kFloat32) packet.quad[1] = reinterpret_cast<const Quad*>(address)[1];
      return packet;
    }
    CLK_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i >= count) continue;
      if (dtype == Dtype::kFloat32)
        packet.word(i) = reinterpret_cast<const uint32_t*>(address)[i];
      else
        packet.set_half(i, reinterpret_cast<const uint16_t*>(address)[i]);
    }
    return packet;
  }

  CLK_INLINE void store(char* address, Dtype dtype, bool whole, int count) {
    if (whole) {
      reinterpret_cast<Quad*>(address)[0] = quad[0];
      if constexpr (Width == 8)
        if (dtype == Dtype::kFloat32) reinterpret_cast<Quad*>(address)[1] = quad[1];
      return;
    }
    CLK_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i >= count) continue;
      if (dtype == Dtype::kFloat32)
        reinterpret_cast<uint32_t*>(address)[i] = word(i);
      else
        reinterpret_cast<uint16_t*>(address)[i] = uint16_t(half(i));
    }
  }

  CLK_INLINE uint32_t half(int index) { return word(index / 2) >> (index % 2 * 16) & 0xFFFFu; }

  // The place must still be zero.
  CLK_INLINE void set_half(int index, uint32_t bits) { word(index / 2) |= bits << (index % 2 * 16); }

  // The place must still be zero.
  CLK_INLINE void set(int index, float value, Dtype dtype) {
    if (dtype == Dtype::kFloat32)
      word(index) = bit_cast<uint32_t>(value);
    else
      set_half(index, round_to_nearest<OneLane>(value, dtype));
  }

  CLK_INLINE float value(int index, Dtype dtype) {
    return dtype == Dtype::kFloat32 ? bit_cast<float>(word(index))
                                    : widen<OneLane>(half(index), dtype);
  }
};

// Calls work(index, whole, count) for each of this thread's packets in [begin, end). The whole
// packets have a loop of their own, which is compiled free of bounds checks.
template <int Width, class Work>
__device__ inline void for_each_packet(int64_t begin, int64_t end, bool aligned, Work work) {
  const int64_t stride = int64_t(blockDim.x) * Width;
  int64_t index = begin + int64_t(threadIdx.x) * Width;
  if (aligned)
    for (; index + Width <= end; index += stride) work(index, true, Width);
  for (; index < end; index += stride) work(index, false, int(lesser<int64_t>(Width, end - index)));
}

}  // namespace clk
