// A list of tensors, cut into chunks. A chunk is one GPU block's or one CPU task's work.
#pragma once

#include "dtypes.h"

namespace clk {

// Dense tensors in one memory order that a kernel walks together.
template <int Operands>
struct Entry {
  char* data[Operands];
  int64_t size;
  uint32_t place;  // in the caller's list
  Dtype dtype[Operands];

  CLK_INLINE char* at(int operand, int64_t index) const {
    return data[operand] + index * width_of(dtype[operand]);
  }

  CLK_INLINE bool all_float32() const {
    bool all = true;
    CLK_UNROLL
    for (int i = 0; i < Operands; ++i) all &= dtype[i] == Dtype::kFloat32;
    return all;
  }

  CLK_INLINE bool aligned_to_16_bytes() const {
    uintptr_t bits = 0;
    CLK_UNROLL
    for (int i = 0; i < Operands; ++i) bits |= reinterpret_cast<uintptr_t>(data[i]);
    return bits % 16 == 0;
  }
};

struct Chunk {
  int entry;
  int64_t begin, end;
};

// Every chunk starts at a multiple of this: the most elements that any kernel takes at a time.
constexpr int kChunkQuantum = 64;

// Travels by value as a kernel argument, so that a CUDA graph captures it.
template <int Operands>
struct Table {
  // ViT-L has 296 tensors. With four operands this is 17 kB, of the 32 kB that a launch may carry.
  static constexpr int kCapacity = 320;

  Entry<Operands> entries[kCapacity];
  int32_t first_chunk[kCapacity + 1];
  int32_t count;
  int32_t chunk_size;

  CLK_INLINE int32_t chunks() const { return first_chunk[count]; }

  CLK_INLINE Chunk chunk(int32_t index) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_chunk[middle] <= index ? low : high) = middle;
    }
    const int64_t begin = int64_t(index - first_chunk[low]) * chunk_size;
    return {low, begin, lesser(begin + chunk_size, entries[low].size)};
  }
};

}  // namespace clk
