// Dot products and the scaled add, on one chunk.
#pragma once

#include "../common/dots.h"
#include "elements.h"

namespace clk::CLK_ISA {

// With Diagonal the right lists are the left ones, and only the upper triangle is made.
template <int Side, bool AllFloat32, bool Diagonal, int... Operand>
static Dots<Side> dots_span(const Entry<2 * Side>& entry, const Chunk& chunk,
                            std::integer_sequence<int, Operand...>) {
  const Span<AllFloat32> spans[] = {{entry, Operand, chunk}...};
  WideSum<Side == 1> sums[Side][Side];
  for_each_vector(chunk.end - chunk.begin, [&](int64_t index, auto... count) {
    const auto read = [&](const auto& span) {
      if (Side > 1 && !span.data) return Float{};
      span.prefetch(index);
      return span(index, count...);
    };
    const Float values[] = {Diagonal && Operand >= Side ? Float{} : read(spans[Operand])...};
    CLK_UNROLL
    for (int pair = 0; pair < Side * Side; ++pair) {
      const int i = pair / Side, j = pair % Side;
      if (!Diagonal || i <= j) sums[i][j].add_product(values[i], values[Diagonal ? j : Side + j]);
    }
  });
  Dots<Side> dots;
  for (int i = 0; i < Side; ++i)
    for (int j = 0; j < Side; ++j) dots.sum[i][j] = sums[i][j].total();
  return dots;
}

template <int Side, bool Diagonal = false>
static Dots<Side> dots_chunk(const Entry<2 * Side>& entry, const Chunk& chunk) {
  const std::make_integer_sequence<int, 2 * Side> operands;
  return entry.all_float32() ? dots_span<Side, true, Diagonal>(entry, chunk, operands)
                             : dots_span<Side, false, Diagonal>(entry, chunk, operands);
}

template <bool AllFloat32>
static void add_span(const Entry<kAddOperands>& entry, const Chunk& chunk, float alpha) {
  const Span<AllFloat32> sum(entry, kSum, chunk), addend(entry, kAddend, chunk);
  for_each_vector(chunk.end - chunk.begin, [&](int64_t index, auto... count) {
    sum.prefetch(index), addend.prefetch(index);
    sum.set(index, sum(index, count...) + alpha * addend(index, count...), count...);
  });
}

static void add_chunk(const Entry<kAddOperands>& entry, const Chunk& chunk, float alpha) {
  (entry.all_float32() ? add_span<true> : add_span<false>)(entry, chunk, alpha);
}

}  // namespace clk::CLK_ISA
