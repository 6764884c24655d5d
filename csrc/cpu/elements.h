// What the kernels that walk a list's elements share.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

// A sum in float64, a lane at a time. Two halves, since a vector of doubles holds half as many.
struct WideSum {
  typedef float Half __attribute__((vector_size(2 * kLanes)));
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));
  struct Halves {
    Half low, high;
  };
  Doubles low = {}, high = {};

  // The product of two floats is exact in float64.
  CLK_INLINE void add_product(Float x, Float y) {
    const Halves a = bit_cast<Halves>(x), b = bit_cast<Halves>(y);
    low += __builtin_convertvector(a.low, Doubles) * __builtin_convertvector(b.low, Doubles);
    high += __builtin_convertvector(a.high, Doubles) * __builtin_convertvector(b.high, Doubles);
  }

  CLK_INLINE double total() const {
    double sum = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) sum += low[lane] + high[lane];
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

  CLK_INLINE Dtype dtype() const { return AllFloat32 ? Dtype::kFloat32 : stored; }

  template <class... Count>
  CLK_INLINE Float operator()(int64_t index, Count... count) const {
    return load_floats(data + index * width_of(dtype()), dtype(), count...);
  }

  CLK_INLINE void set(int64_t index, Float values, int64_t count = kLanes) const {
    if (dtype() == Dtype::kFloat32) return void(memcpy(data + 4 * index, &values, size_t(4 * count)));
    const HalfWord bits = __builtin_convertvector(round_to_nearest<Simd>(values, dtype()), HalfWord);
    memcpy(data + 2 * index, &bits, size_t(2 * count));
  }
};

}  // namespace clk::CLK_ISA
