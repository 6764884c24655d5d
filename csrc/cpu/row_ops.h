// Host side: the ops that work a row at a time.
#pragma once

#include <memory>
#include <numeric>

#include "threads.h"

namespace clk {

// A matrix as Python passes it: address, dtype code, row stride.
using MatrixArgument = std::tuple<uintptr_t, uint8_t, int64_t>;

template <class T = float>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline Matrix matrix(const MatrixArgument& argument) {
  const auto [address, dtype, row_stride] = argument;
  return {at<char>(address), Dtype(dtype), row_stride};
}

// Has `compute` write each sample's loss to `losses`, or with `reduces`, their sum times `scale`.
template <class Compute>
void write_losses(uintptr_t losses, int64_t rows, double scale, bool reduces, Compute compute) {
  std::vector<float> each(reduces ? rows : 0);
  compute(reduces ? each.data() : at(losses));
  if (reduces) *at(losses) = float(scale * std::accumulate(each.begin(), each.end(), 0.0));
}

inline void etf_loss(MatrixArgument features, MatrixArgument vertices, MatrixArgument teacher,
                     uintptr_t labels, int64_t rows, int64_t width, float align, float distill,
                     double scale, bool reduces, uintptr_t losses, uintptr_t gradient, int threads) {
  write_losses(losses, rows, scale, reduces, [&](float* each) {
    const EtfLoss task = {matrix(features), matrix(vertices), matrix(teacher), at<int64_t>(labels),
                          width, align, distill, float(scale), each, at(gradient)};
    for_each_row(active->etf_loss, task, rows, width, threads);
  });
}

inline void best_allowed(uintptr_t scores, int64_t rows, int64_t classes, uintptr_t mask,
                         int64_t mask_stride, uintptr_t winners, int threads) {
  const BestAllowed task = {at(scores), classes, at<uint8_t>(mask), mask_stride, at<int64_t>(winners)};
  for_each_row(active->best_allowed, task, rows, classes, threads);
}

template <RowKernel<RowUpdate> CpuKernels::*Kernel>
void update_rows(MatrixArgument features, int64_t rows, int64_t width, uintptr_t values,
                 int64_t columns, int threads) {
  const RowUpdate task = {matrix(features), width, at(values), columns};
  for_each_row(active->*Kernel, task, rows, width + columns, threads);
}

// The rows that a fused product takes at a time. They are whole tiles of every instruction set.
constexpr int64_t kHeight = 48;

struct alignas(64) Panel {
  float values[kPanel];
};

inline void project_keys(MatrixArgument keys, int64_t rows, int64_t width, uintptr_t basis,
                         int64_t rank, uintptr_t out, int threads) {
  const int64_t panels = divide_up(rank, kPanel), columns = divide_up(width, kPanel);
  // It is kept between calls, since new pages would cost more than the products of a few keys.
  thread_local std::vector<Panel> laid_out;
  if (const size_t needed = panels * width + columns * rank; laid_out.size() < needed) laid_out.resize(needed);
  const Projection task = {at(std::get<0>(keys)), at(basis), std::get<2>(keys), rank, width,
                           laid_out[0].values, laid_out[panels * width].values, at(out)};
  // Each thread takes an equal run of rows, in whole tiles.
  const int64_t share = divide_up(rows, threads * kHeight / 2) * kHeight / 2;
  // A thread must fetch the panels that the others laid out, which a few rows do not repay.
  const bool is_large = rows > 2 * kHeight && rows * rank * width > 16 * kChunkSize;
#pragma omp parallel num_threads(threads) if (is_large)
  {
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < panels; ++panel) active->basis_panels(task, panel, panel + 1);
    const std::unique_ptr<Panel[]> room(new Panel[kHeight * (panels + columns)]);
#pragma omp for schedule(static) nowait
    for (int64_t first = 0; first < rows; first += share)
      for (int64_t top = first, end = lesser(first + share, rows); top < end; top += kHeight)
        active->project(task, top, lesser(top + kHeight, end), room[0].values);
  }
}

inline void difference_panels(uintptr_t weight, int64_t classes, int64_t depth, uintptr_t panels,
                              int threads) {
  for_each_row(active->difference_panels, {at(weight), classes, depth, at(panels)},
               (classes + kPanel - 1) / kPanel, kPanel * depth, threads);
}

// With `panels` in place of `products`, these are made a few rows at a time, just before they are read.
inline void ova_scores(MatrixArgument features, int64_t rows, int64_t width, uintptr_t products,
                       int64_t classes, float temperature, const std::vector<int64_t>& task_sizes,
                       uintptr_t scores, MatrixArgument logits, uintptr_t winners,
                       uintptr_t panels, int threads) {
  const OvaScores task = {{matrix(features), width, at(products), classes, temperature},
                          task_sizes.data(), int64_t(task_sizes.size()), at(scores), matrix(logits),
                          at<int64_t>(winners)};
  if (!panels) return for_each_row(active->ova_scores, task, rows, width + classes, threads);
#pragma omp parallel num_threads(threads)
  {
    std::vector<Panel> room(kHeight * classes / kPanel + 1);  // reused, so it stays in the cache
#pragma omp for schedule(dynamic, 2)
    for (int64_t top = 0; top < rows; top += kHeight) {
      OvaScores own = task;
      own.features.data += top * task.features.row_stride * sizeof(float);
      own.products = reinterpret_cast<float*>(room.data());
      own.scores += top * task.tasks;
      if (winners) own.logits.data += top * task.logits.row_stride * sizeof(float), own.winners += top;
      const PanelProduct product = {reinterpret_cast<const float*>(own.features.data), at(panels),
                                    own.features.row_stride, width, classes, own.products};
      active->product(product, 0, lesser(kHeight, rows - top));
      active->ova_scores(own, 0, lesser(kHeight, rows - top));
    }
  }
}

inline void ova_loss(MatrixArgument features, int64_t rows, int64_t width, uintptr_t products,
                     int64_t classes, float temperature, uintptr_t labels, float positive,
                     double scale, bool reduces, uintptr_t losses, uintptr_t along, int threads) {
  write_losses(losses, rows, scale, reduces, [&](float* each) {
    const OvaLoss task = {{matrix(features), width, at(products), classes, temperature},
                          at<int64_t>(labels), positive, float(scale), each, at(along)};
    for_each_row(active->ova_loss, task, rows, width + 4 * classes, threads);
  });
}

inline void prompt_keys(uintptr_t keys, uintptr_t fresh, uintptr_t attention, int64_t layers,
                        int64_t components, int64_t width, int64_t frozen, uintptr_t weighted,
                        uintptr_t squared, int threads) {
  const PromptKeys task = {at(keys), at(fresh), at(attention), components,
                           frozen,   width,     at(weighted),  at(squared)};
  for_each_row(active->prompt_keys, task, layers * components, width, threads);
}

inline void prompt_cosines(uintptr_t dots, uintptr_t squares, int64_t rows, int64_t columns,
                           int threads) {
  for_each_row(active->prompt_cosines, {at(dots), at(squares), columns}, rows, columns, threads);
}

inline void key_gradients(uintptr_t fresh, uintptr_t attention, int64_t rows, int64_t width,
                          uintptr_t by_weighted, uintptr_t by_squared, int threads) {
  const KeyGradients task = {at(fresh), at(attention), width, at(by_weighted), at(by_squared)};
  for_each_row(active->key_gradients, task, rows, width, threads);
}

inline void mixing_gradients(uintptr_t grad, uintptr_t prompts, uintptr_t cosines, int64_t batch,
                             int64_t layers, int64_t components, int64_t frozen, int64_t length,
                             uintptr_t by_prompts, uintptr_t by_cosines, int threads) {
  const int64_t pieces = (length + kMixPiece - 1) / kMixPiece;
  const MixingGradients task = {at(grad), at(prompts), at(cosines), layers, batch, components,
                                frozen, length, pieces, at(by_prompts), at(by_cosines)};
  for_each_row(active->mixing_gradients, task, layers * pieces, batch * kMixPiece, threads);
}

}  // namespace clk
