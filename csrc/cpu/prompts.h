// What prompt_mix does before, between and after its products.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

CLK_INLINE float inverse_norm(const float* row, int64_t width) {
  return inverse_norm(Row<true>({reinterpret_cast<const char*>(row), Dtype::kFloat32, 0}, 0), width);
}

static void prompt_keys_rows(const PromptKeys& task, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const int64_t start = row * task.width, frozen_so_far = (row / task.components + 1) * task.frozen;
    const float* key = row % task.components < task.frozen
                           ? task.keys + start
                           : task.fresh + (row - frozen_so_far) * task.width;
    const float inverse = inverse_norm(key, task.width);
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      Float unit = inverse * floats(key + column, count...);
      if (task.attention) {
        const Float attention = floats(task.attention + start + column, count...);
        store(task.squared + start + column, attention * attention, count...);
        unit *= attention;
      }
      store(task.weighted + start + column, unit, count...);
    });
  }
}

static void prompt_cosines_rows(const PromptCosines& task, int64_t begin, int64_t end) {
  float *dots = task.dots + begin * task.columns, *squares = task.squares + begin * task.columns;
  for_each_vector((end - begin) * task.columns, [&](int64_t index, auto... count) {
    const Float square = floats(squares + index, count...);
    const Float inverse = square < FLT_MIN ? Float{} : Simd::rsqrt(square);
    store(squares + index, inverse, count...);
    store(dots + index, inverse * floats(dots + index, count...), count...);
  });
}

static void key_gradients_rows(const KeyGradients& task, int64_t begin, int64_t end) {
  for (int64_t start = begin * task.width; start < end * task.width; start += task.width) {
    const float* key = task.fresh + start;
    float* gradient = task.by_weighted + start;
    const float inverse = inverse_norm(key, task.width);
    Float products = {};
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float unit = inverse * floats(key + column, count...);
      Float by_unit = floats(gradient + column, count...);
      if (task.attention) {
        const Float attention = floats(task.attention + start + column, count...);
        float* other = task.by_squared + start + column;
        store(other, by_unit * unit - attention * floats(other, count...), count...);
        by_unit *= attention;
        store(gradient + column, by_unit, count...);
      }
      products += by_unit * unit;
    });
    const float along = sum_lanes(products) * inverse;
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float across = floats(gradient + column, count...) - along * floats(key + column, count...);
      store(gradient + column, inverse * across, count...);
    });
  }
}

}  // namespace clk::CLK_ISA
