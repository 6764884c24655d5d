// The epilogues of the one-versus-all ops.
#pragma once

#include "etf.h"
#include "sigmoid.h"

namespace clk::CLK_ISA {

// Between a float's bits and an integer that sorts as the float does. It is its own inverse.
template <class Signed>
CLK_INLINE Signed in_order(Signed bits) {
  return bits ^ (bits >> 31 & INT32_MAX);
}

// Reads up to one vector past the end, and ignores it. As in torch, NaN wins.
CLK_INLINE float largest(const float* values, int64_t count) {
  const auto larger = [](SignedWord a, SignedWord b) { return a > b ? a : b; };
  const auto key = [](Float x) { return x != x ? SignedWord{} + INT32_MAX : in_order(SignedWord(x)); };
  SignedWord best = SignedWord{} + INT32_MIN;
  int64_t left = count;
  for (; left > kLanes; left -= kLanes, values += kLanes) best = larger(key(floats(values)), best);
  best = lane_numbers(EachLane{}) < uint32_t(left) ? larger(key(floats(values)), best) : best;
  CLK_UNROLL
  for (int pass = 1; pass < kLanes; pass *= 2)
    best = larger(zip<0>(best, best, EachLane{}), zip<kLanes / 2>(best, best, EachLane{}));
  return bit_cast<float>(in_order<int32_t>(best[0]));
}

// The row's products have been read, so its routed logits take their place.
CLK_INLINE void route(const OvaScores& task, int64_t row) {
  const float* logits = reinterpret_cast<const float*>(Row<true>(task.logits, row).data);
  float* sums = task.products + row * task.classes;
  int64_t column = 0;
  for (int64_t index = 0; index < task.tasks; ++index) {
    const float log_score = task.scores[row * task.tasks + index];
    for (const int64_t stop = column + task.task_sizes[index]; column < stop; ++column)
      sums[column] = logits[column] + log_score;
  }
}

static void ova_scores_rows(const OvaScores& task, int64_t begin, int64_t end) {
  float* margins = task.scores + begin * task.tasks;
  int64_t filled = 0;
  for (int64_t row = begin; row < end; ++row) {
    const float scale = inverse_norm(Row<true>(task.features, row), task.width) / task.temperature;
    const float* products = task.products + row * task.classes;
    for (int64_t index = 0; index < task.tasks; products += task.task_sizes[index++])
      margins[filled++] = scale * largest(products, task.task_sizes[index]);
  }
  for_each_vector(filled, [&](int64_t index, auto... count) {
    const Float z = floats(margins + index, count...);
    store(margins + index, task.winners ? -Sigmoid(-z).softplus() : Sigmoid(z).value(), count...);
  });
  if (!task.winners) return;
  for (int64_t row = begin; row < end; ++row) route(task, row);
  best_allowed_rows({task.products, task.classes, nullptr, 0, task.winners}, begin, end);
}

static void ova_loss_rows(const OvaLoss& task, int64_t begin, int64_t end) {
  const Float zero = {};
  for (int64_t row = begin; row < end; ++row) {
    const float inverse = inverse_norm(Row<true>(task.features, row), task.width);
    const float scale = inverse / task.temperature;
    float* products = task.products + row * task.classes;
    Float losses = {}, along = {};
    for_each_vector(task.classes, [&](int64_t column, auto... count) {
      const Word lanes = lane_numbers(EachLane{});
      const auto own = lanes + uint32_t(column) == uint32_t(task.labels[row]);
      Float weight = own ? zero + task.positive : zero + (1.0f - task.positive);
      if constexpr (sizeof...(count)) weight = lanes < uint32_t((count + ...)) ? weight : zero;
      const Float z = scale * floats(products + column, count...);
      const Sigmoid wrong(own ? -z : z);
      const Float slope = (own ? -weight : weight) * wrong.value() * task.scale;
      losses += weight * wrong.softplus();
      along += slope * z;
      store(products + column, slope * scale, count...);
    });
    task.losses[row] = sum_lanes(losses);
    task.along[row] = sum_lanes(along) * inverse * inverse;
  }
}

}  // namespace clk::CLK_ISA
