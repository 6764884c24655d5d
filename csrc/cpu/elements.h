// What the kernels that walk a list's elements share.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

// A sum in float64, a lane at a time. A vector of floats makes two of doubles. With TwoChains
// each has its own total, so that neither waits for the other; without, it takes fewer registers.
template <bool TwoChains = true>
struct WideSum {
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));
  Doubles totals[1 + TwoChains] = {};

  template <int Part>
  static CLK_INLINE Doubles widened(Float x) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, Part));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(_mm256_extractf128_ps(x, Part));
#else
    return Doubles{x[2 * Part], x[2 * Part + 1]};
#endif
  }

  // The product of two floats is exact in float64.
  CLK_INLINE void add_product(Float x, Float y) {
    totals[0] += widened<0>(x) * widened<0>(y);
    totals[TwoChains] += widened<1>(x) * widened<1>(y);
  }

  CLK_INLINE double total() const {
    double sum = 0;
    for (const Doubles& part : totals)
      for (int lane = 0; lane < kLanes / 2; ++lane) sum += part[lane];
    return sum;
  }
};

// One operand's part of a chunk. With AllFloat32 the conversions are compiled out.
template <bool AllFloat32>
struct Span {
  char* data;
  Dtype stored;

  template <int Operands>
  CLK_INLINE Span(const Entry<Operands>& entry, int operand, const Chunk& chunk)
      : data(entry.data[operand] ? entry.at(operand, chunk.begin) : nullptr),
        stored(entry.dtype[operand]) {}

  CLK_INLINE Span(char* address, Dtype dtype) : data(address), stored(dtype) {}

  CLK_INLINE Dtype dtype() const { return AllFloat32 ? Dtype::kFloat32 : stored; }

  template <class... Count>
  CLK_INLINE Float operator()(int64_t index, Count... count) const {
    return load_floats(data + index * width_of(dtype()), dtype(), count...);
  }

  // The processor's own prefetcher stops at the end of each page.
  CLK_INLINE void prefetch(int64_t index) const {
    __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(data) + index * width_of(dtype()) + 2048));
  }

  CLK_INLINE void set(int64_t index, Float values, int64_t count = kLanes) const {
    if (dtype() == Dtype::kFloat32) return void(memcpy(data + 4 * index, &values, size_t(4 * count)));
    const HalfWord bits = __builtin_convertvector(round_to_nearest<Simd>(values, dtype()), HalfWord);
    memcpy(data + 2 * index, &bits, size_t(2 * count));
  }
};

}  // namespace clk::CLK_ISA
