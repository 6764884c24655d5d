// Host side: the ops that work a row at a time.
#pragma once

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

inline void ova_scores(MatrixArgument features, int64_t rows, int64_t width, uintptr_t products,
                       int64_t classes, float temperature, const std::vector<int64_t>& task_sizes,
                       uintptr_t scores, MatrixArgument logits, uintptr_t winners, int threads) {
  const OvaScores task = {{matrix(features), width, at(products), classes, temperature},
                          task_sizes.data(), int64_t(task_sizes.size()), at(scores), matrix(logits),
                          at<int64_t>(winners)};
  for_each_row(active->ova_scores, task, rows, width + classes, threads);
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
