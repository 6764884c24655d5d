// The quadratic penalty on one chunk.
#pragma once

#include <initializer_list>

#include "../common/penalty.h"
#include "elements.h"

namespace clk::CLK_ISA {

template <bool AllFloat32>
static double penalize_span(const Entry<kPenaltyOperands>& entry, const Chunk& chunk, float weight,
                            bool adds) {
  const Span<AllFloat32> param(entry, kWeights, chunk), anchor(entry, kAnchor, chunk),
      fisher(entry, kCurvature, chunk), gradient(entry, kGradient, chunk);
  WideSum<> sum;
  for_each_vector(chunk.end - chunk.begin, [&](int64_t index, auto... count) {
    for (const auto* span : {&param, &anchor, &fisher}) span->prefetch(index);
    const Float moved = param(index, count...) - anchor(index, count...);
    const Float pull = fisher(index, count...) * moved;
    sum.add_product(pull, moved);
    if (!gradient.data) return;
    const Float before = adds ? gradient(index, count...) : Float{};
    gradient.set(index, before + 2.0f * weight * pull, count...);
  });
  return sum.total();
}

// Returns the sum without the weight. `adds` to the gradient, or else overwrites it.
static double penalize_chunk(const Entry<kPenaltyOperands>& entry, const Chunk& chunk, float weight,
                             bool adds) {
  return (entry.all_float32() ? penalize_span<true> : penalize_span<false>)(entry, chunk, weight, adds);
}

}  // namespace clk::CLK_ISA
