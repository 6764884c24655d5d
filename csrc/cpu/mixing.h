// Both gradients of prompt_mix's mixing, for a few trained components. As two products they are
// too thin for BLAS, and would each read the whole upstream gradient.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

constexpr int kMixSamples = kLanes == 16 ? 4 : 2, kMixComponents = 5;

// Some samples against some components, over one piece of the columns.
template <int Components>
static void mixing_tile(const MixingGradients& task, int64_t piece, int64_t top, int64_t first) {
  const int64_t layer = piece / task.pieces, start = piece % task.pieces * kMixPiece;
  const int64_t trained = task.components - task.frozen;
  const int64_t own = layer * task.components + task.frozen + first;
  const float* prompts = task.prompts + own * task.length + start;
  float* by_prompts = task.by_prompts + own * task.length + start;
  const float* grads[kMixSamples];
  float cosines[kMixSamples][Components];
  for (int s = 0; s < kMixSamples; ++s) {  // past the end, the last sample counts with weight 0
    const int64_t sample = lesser(top + s, task.batch - 1);
    grads[s] = task.grad + (layer * task.batch + sample) * task.length + start;
    for (int c = 0; c < Components; ++c)
      cosines[s][c] = top + s < task.batch ? task.cosines[sample * task.layers * task.components + own + c] : 0.0f;
  }
  Float dots[kMixSamples][Components] = {};
  const int64_t length = task.length;
  for_each_vector(lesser(kMixPiece, length - start), [&](int64_t column, auto... count) {
    Float grad[kMixSamples];
    CLK_UNROLL
    for (int s = 0; s < kMixSamples; ++s) {
      grad[s] = floats(grads[s] + column, count...);
      if (first == 0)  // the next samples'
        __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(grads[s] + column) + 4 * kMixSamples * length), 0, 2);
    }
    CLK_UNROLL
    for (int c = 0; c < Components; ++c) {
      const Float prompt = floats(prompts + c * length + column, count...);
      Float sum = top ? floats(by_prompts + c * length + column, count...) : Float{};
      CLK_UNROLL
      for (int s = 0; s < kMixSamples; ++s) sum += cosines[s][c] * grad[s], dots[s][c] += prompt * grad[s];
      store(by_prompts + c * length + column, sum, count...);
    }
  });
  CLK_UNROLL
  for (int s = 0; s < kMixSamples; ++s) {
    float* out = task.by_cosines + (piece * task.batch + lesser(top + s, task.batch - 1)) * trained;
    CLK_UNROLL
    for (int c = 0; c < Components; ++c) out[first + c] = sum_lanes(dots[s][c]);
  }
}

static void mixing_pieces(const MixingGradients& task, int64_t begin, int64_t end) {
  static constexpr decltype(&mixing_tile<1>) tiles[kMixComponents] = {
      mixing_tile<1>, mixing_tile<2>, mixing_tile<3>, mixing_tile<4>, mixing_tile<5>};
  const int64_t trained = task.components - task.frozen;
  for (int64_t piece = begin; piece < end; ++piece)
    for (int64_t top = 0; top < task.batch; top += kMixSamples)
      for (int64_t first = 0; first < trained; first += kMixComponents)
        tiles[lesser<int64_t>(trained - first, kMixComponents) - 1](task, piece, top, first);
}

}  // namespace clk::CLK_ISA
