// The row kernels of the ETF ops.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

template <bool AllFloat32, bool Distills>
static void etf_loss_span(const EtfLoss task, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const Row<AllFloat32> feature(task.features, row), vertex(task.vertices, task.labels[row]),
        teacher(Distills ? task.teacher : task.features, row);
    Float xx = {}, xe = {}, xt = {}, tt = {};
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      const Float x = feature(column, count...);
      xx += x * x;
      xe += x * vertex(column, count...);
      if constexpr (Distills) {
        const Float t = teacher(column, count...);
        xt += x * t;
        tt += t * t;
      }
    });
    const float inverse = inverse_norm(xx), teacher_inverse = Distills ? inverse_norm(tt) : 0.0f;
    const float aligned = sum_lanes(xe) * inverse;
    const float kept = Distills ? sum_lanes(xt) * inverse * teacher_inverse : 1.0f;
    const float pull = task.align * (aligned - 1.0f), hold = task.distill * (kept - 1.0f);
    task.losses[row] = 0.5f * (pull * (aligned - 1.0f) + hold * (kept - 1.0f));
    if (!task.gradient) continue;

    // The rows are still in the first-level cache. Meanwhile the next ones can be on their way.
    const float scale = task.scale * inverse, on_vertex = scale * pull;
    const float on_teacher = scale * hold * teacher_inverse;
    const float on_feature = -scale * (pull * aligned + hold * kept) * inverse;
    const int64_t next = lesser(row + 1, end - 1);
    const Row<AllFloat32> ahead[] = {{task.features, next},
                                     {Distills ? task.teacher : task.features, next}};
    float* gradient = task.gradient + row * task.width;
    for_each_vector(task.width, [&](int64_t column, auto... count) {
      for (const auto& coming : ahead) __builtin_prefetch(coming.data + column * width_of(coming.stored));
      Float sum = on_feature * feature(column, count...) + on_vertex * vertex(column, count...);
      if constexpr (Distills) sum += on_teacher * teacher(column, count...);
      store(gradient + column, sum, count...);
    });
  }
}

static void etf_loss_rows(const EtfLoss& task, int64_t begin, int64_t end) {
  const bool all_float32 = task.features.dtype == Dtype::kFloat32 &&
                           task.vertices.dtype == Dtype::kFloat32 &&
                           task.teacher.dtype == Dtype::kFloat32;
  const bool distills = task.teacher.data;
  const auto span = all_float32
                        ? (distills ? etf_loss_span<true, true> : etf_loss_span<true, false>)
                        : (distills ? etf_loss_span<false, true> : etf_loss_span<false, false>);
  span(task, begin, end);
}

static void best_allowed_rows(const BestAllowed& task, int64_t begin, int64_t end) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const Float lowest = Float{} - FLT_MAX, infinity = Float{} + INFINITY;
  for (int64_t row = begin; row < end; ++row) {
    const float* scores = task.scores + row * task.classes;
    Float best = -infinity;
    Word best_column = {};
    for_each_vector(task.classes, [&](int64_t column, auto... count) {
      Float score = floats(scores + column, count...);
      score = score != score ? infinity : score < lowest ? lowest : score;
      if (task.mask || sizeof...(count)) {
        Bytes allowed = {};
        const size_t bytes = sizeof...(count) ? (count + ... + 0) : kLanes;
        if (task.mask)
          memcpy(&allowed, task.mask + row * task.mask_stride + column, bytes);
        else
          memset(&allowed, 1, bytes);
        score = __builtin_convertvector(allowed, Word) != 0 ? score : -infinity;
      }
      best_column = score > best ? Word{} + uint32_t(column) : best_column;
      best = score > best ? score : best;
    });
    int64_t winner = -1;
    float top = -INFINITY;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t column = int64_t(best_column[lane]) + lane;
      if (best[lane] > top || (best[lane] == top && column < winner)) top = best[lane], winner = column;
    }
    task.winners[row] = winner;
  }
}

}  // namespace clk::CLK_ISA
