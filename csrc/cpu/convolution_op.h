// Host side: chooses the blocks of a 3 × 3 convolution, and spreads them over threads. The order of
// every sum follows from the shapes alone, so the threads do not change the result.
#pragma once

#include <algorithm>
#include <array>

#include "product_op.h"

namespace clk {

// The address, and the shape in torch's order: samples, channels, height and width.
using ImagesArgument = std::tuple<uintptr_t, std::array<int64_t, 4>>;
// The address, and the strides of the inputs, the outputs and the taps.
using FiltersArgument = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;
// The addresses of the scale, the bias and the residual, and whether a ReLU follows.
using EpilogueArgument = std::tuple<uintptr_t, uintptr_t, uintptr_t, bool>;

constexpr int64_t kBlockTiles = 96;

inline Images images_of(const ImagesArgument& argument) {
  const auto [address, shape] = argument;
  return {at(address), shape[0], shape[2], shape[3], shape[1]};
}

// A tile is 4 × 4 pixels of the convolution's output, or of that one's gradient.
inline int64_t tiles_of(const Images& output) {
  return output.samples * divide_up(output.height, 4) * divide_up(output.width, 4);
}

// With `backwards`, `to` is the input's gradient and `from` the output's.
inline void convolve(ImagesArgument to, ImagesArgument from, FiltersArgument filters, EpilogueArgument after,
                     int stride, bool backwards, int threads) {
  const ConvolutionKernels& kernels = active->convolution[stride - 1];
  const auto [address, input_stride, output_stride, tap_stride] = filters;
  const auto [scale, bias, residual, relu] = after;
  const int64_t inputs = images_of(from).channels, outputs = images_of(to).channels;
  Convolution task = {images_of(from), images_of(to),
                      {at(address), inputs, outputs, input_stride, output_stride, tap_stride},
                      {at(scale), at(bias), at(residual), relu}};
  expect_result(std::get<0>(to), task.output.samples * task.output.height * task.output.width * outputs * 4);
  const int64_t tiles = tiles_of(backwards ? task.images : task.output);
  if (36 * tiles * inputs * outputs < kLeastSharedWork) threads = 1;
  // Transformed filters are four times as large. They are kept where they fit the last-level cache
  // and serve several blocks. Otherwise making a panel of them again is quicker than fetching it.
  const bool keeps = tiles > kBlockTiles && inputs * outputs <= 192 * 192;
  task.block = keeps ? kBlockTiles / stride : kBlockTiles;
  if (keeps)
    task.kept = static_cast<float*>(thread_room(Room::kShared, kernels.kept_size(task) * sizeof(float)));
  // Threads take runs of tiles. Where those would be too short to repay transforming the filters,
  // they take shares of the output channels too.
  const int64_t most_shares = keeps ? 1 : divide_up(outputs, 4 * kMostLanes);
  int64_t runs = threads;
  for (int64_t fewer = threads - 1; fewer && runs > divide_up(tiles, kBlockTiles); --fewer)
    if (threads % fewer == 0 && threads / fewer <= most_shares) runs = fewer;
  runs = lesser(runs, tiles);
  const int64_t shares = threads / runs;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    if (keeps) {
#pragma omp for schedule(static, 1)
      for (int share = 0; share < threads; ++share) kernels.keep_filters(task, share, threads);
    }
#pragma omp for schedule(static, 1) nowait
    for (int64_t index = 0; index < runs * shares; ++index) {
      const int64_t run = index / shares;
      const auto kernel = backwards ? kernels.backward : kernels.forward;
      kernel(task, tiles * run / runs, tiles * (run + 1) / runs, index % shares, shares);
    }
  }
}

// Fills `out`, which is dense [outputs, 3, 3, inputs].
inline void filter_gradient(uintptr_t out, ImagesArgument images, ImagesArgument grads, int stride, int threads) {
  const ConvolutionKernels& kernels = active->convolution[stride - 1];
  FilterGradient task = {images_of(images), images_of(grads)};
  const int64_t inputs = task.images.channels, outputs = task.grads.channels;
  const int64_t tiles = tiles_of(task.grads), size = 9 * inputs * outputs;
  if (36 * tiles * inputs * outputs < kLeastSharedWork) threads = 1;
  // Both operands of a wide or strided layer fit the second-level cache only in half a block.
  task.block = (inputs + outputs >= 128 || stride == 2) && tiles > kBlockTiles ? kBlockTiles / 2 : kBlockTiles;
  // Each group of tiles has sums of its own, which together stay in the last-level cache.
  int64_t groups = 1;
  while (2 * groups * size <= 1 << 20 && 2 * groups * task.block <= tiles && groups < 32) groups *= 2;
  const int64_t shares = divide_up(threads, groups), spacing = round_up(size, kMostLanes);
  float* others = static_cast<float*>(thread_room(Room::kShared, (groups - 1) * spacing * sizeof(float)));
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for schedule(static)
    for (int64_t index = 0; index < groups * shares; ++index) {
      const int64_t group = index / shares;
      kernels.sum_filter_gradients(task, tiles * group / groups, tiles * (group + 1) / groups, index % shares,
                                   shares, group ? others + (group - 1) * spacing : at(out));
    }
#pragma omp for schedule(static) nowait
    for (int64_t first = 0; first < size; first += 1024)
      for (int64_t group = 1; group < groups; ++group)
        for (int64_t index = first; index < lesser(first + 1024, size); ++index)
          at(out)[index] += others[(group - 1) * spacing + index];
  }
}

}  // namespace clk
