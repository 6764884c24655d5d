// Softmax attention without a mask, and its gradients, for one head of one sample. The weights of a
// band of queries stay in the cache, and the backward pass computes them again.
#pragma once

#include "product.h"
#include "sigmoid.h"

namespace clk::CLK_ISA {

// Turns a row of scores into its softmax. The row is padded to whole vectors.
CLK_INLINE void softmax(float* row, int64_t count) {
  const int64_t padded = round_up(count, kLanes);
  for (int64_t index = count; index < padded; ++index) row[index] = -INFINITY;
  Float largest = floats(row), total = {};
  for (int64_t index = kLanes; index < padded; index += kLanes)
    largest = floats(row + index) > largest ? floats(row + index) : largest;
  CLK_UNROLL
  for (int pass = 1; pass < kLanes; pass *= 2) {
    const Float low = zip<0>(largest, largest, EachLane{}), high = zip<kLanes / 2>(largest, largest, EachLane{});
    largest = low > high ? low : high;
  }
  for (int64_t index = 0; index < padded; index += kLanes) {
    const Float weight = decay(floats(row + index) - largest);
    store(row + index, weight);
    total += weight;
  }
  const float inverse = 1 / sum_lanes(total);
  for (int64_t index = 0; index < padded; index += kLanes) store(row + index, floats(row + index) * inverse);
}

// From the gradient of a row of weights to that of its scores.
CLK_INLINE void softmax_backward(float* grads, const float* weights, int64_t count) {
  Float products = {};
  for_each_vector(count, [&](int64_t index, auto... rest) {
    products += floats(grads + index, rest...) * floats(weights + index);
  });
  const float along = sum_lanes(products);
  for_each_vector(count, [&](int64_t index, auto... rest) {
    store(grads + index, (floats(grads + index, rest...) - along) * floats(weights + index));
  });
}

static void attend(const Attention& task, int64_t sample, int64_t head) {
  constexpr int64_t kMostWeights = 48'000;
  const int64_t keys = task.keys, width = task.width, stride = round_up(keys, 16) | 16;
  const EvenParts bands(task.queries, kMostWeights / stride < kBandRows ? kBandRows : kMostWeights / stride);
  float* weights = static_cast<float*>(thread_room(Room::kResults, 2 * bands.length(0) * stride * sizeof(float)));
  float* by_scores = weights + bands.length(0) * stride;
  const auto rows_of = [&](const Heads& heads, int64_t top) {
    return heads.data + sample * heads.sample_stride + head * heads.head_stride + top * heads.token_stride;
  };
  const auto read = [&](const Heads& heads, int64_t top = 0) {
    return Strided<const float>{rows_of(heads, top), heads.token_stride, 1};
  };
  for (int64_t band = 0; band < bands.parts; ++band) {
    const int64_t top = bands.begin(band), rows = bands.length(band);
    const auto to_queries = [&](const Heads& out, const float* left, const Heads& right, float scale) {
      multiply<float>({{left, stride, 1}, read(right), rows_of(out, top), rows, keys, width, out.token_stride,
                       nullptr, 0, scale});
    };
    const auto to_keys = [&](const Heads& out, const float* left, const Heads& right, float scale) {
      multiply<float>({{left, 1, stride}, read(right, top), rows_of(out, 0), keys, rows, width, out.token_stride,
                       band ? rows_of(out, 0) : nullptr, out.token_stride, scale});
    };
    multiply<float>({read(task.query, top), read(task.key).transposed(), weights, rows, width, keys, stride,
                     nullptr, 0, task.scale});
    for (int64_t row = 0; row < rows; ++row) softmax(weights + row * stride, keys);
    if (!task.query_grad.data) {
      to_queries(task.output, weights, task.value, 1);
      continue;
    }
    multiply<float>({read(task.output, top), read(task.value).transposed(), by_scores, rows, width, keys, stride});
    for (int64_t row = 0; row < rows; ++row) softmax_backward(by_scores + row * stride, weights + row * stride, keys);
    to_keys(task.value_grad, weights, task.output, 1);
    to_keys(task.key_grad, by_scores, task.query, task.scale);
    to_queries(task.query_grad, by_scores, task.key, task.scale);
  }
}

}  // namespace clk::CLK_ISA
