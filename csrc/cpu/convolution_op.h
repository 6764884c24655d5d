// Host side: chooses the blocks of a 3 × 3 convolution, and spreads them over threads. The order of
// every sum follows from the shapes alone, so the threads do not change the result.
#pragma once

#include <algorithm>
#include <array>

#include "product_op.h"

namespace clk {

using ShapeArgument = std::array<int64_t, 3>;
// The address, the inputs and outputs, and the strides of the inputs, the outputs and the taps.
using FiltersArgument = std::tuple<uintptr_t, int64_t, int64_t, int64_t, int64_t, int64_t>;
// The addresses of the scale, the bias and the residual, and whether a ReLU follows.
using EpilogueArgument = std::tuple<uintptr_t, uintptr_t, uintptr_t, bool>;

inline int64_t tiles_of(const ImageShape& shape) {
  return shape.samples * divide_up(shape.height, 4) * divide_up(shape.width, 4);
}

inline void convolve(uintptr_t output, uintptr_t images, ShapeArgument sizes, FiltersArgument filters,
                     EpilogueArgument after, int threads) {
  const auto [address, inputs, outputs, input_stride, output_stride, tap_stride] = filters;
  const auto [scale, bias, residual, relu] = after;
  Convolution task = {at(images), at(output), {sizes[0], sizes[1], sizes[2]},
                      {at(address), inputs, outputs, input_stride, output_stride, tap_stride},
                      {at(scale), at(bias), at(residual), relu}};
  const int64_t tiles = tiles_of(task.shape);
  if (36 * tiles * inputs * outputs < kLeastSharedWork) threads = 1;
  // Transformed filters are four times as large. They are kept where they fit the last-level cache
  // and serve several blocks. Otherwise making a panel of them again is quicker than fetching it.
  const bool keeps = tiles > kBlockTiles && inputs * outputs <= 192 * 192;
  if (keeps)
    task.kept = static_cast<float*>(thread_room(Room::kShared, active->convolution.kept_size(task) * sizeof(float)));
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
      for (int share = 0; share < threads; ++share) active->convolution.keep_filters(task, share, threads);
    }
#pragma omp for schedule(static, 1) nowait
    for (int64_t index = 0; index < runs * shares; ++index) {
      const int64_t run = index / shares;
      active->convolution.convolve(task, tiles * run / runs, tiles * (run + 1) / runs, index % shares, shares);
    }
  }
}

// Fills `out`, which is dense [outputs, 3, 3, inputs].
inline void filter_gradient(uintptr_t out, uintptr_t images, uintptr_t grads, ShapeArgument sizes,
                            int64_t inputs, int64_t outputs, int threads) {
  FilterGradient task = {at(images), at(grads), {sizes[0], sizes[1], sizes[2]}, inputs, outputs};
  const int64_t tiles = tiles_of(task.shape), size = 9 * inputs * outputs;
  if (36 * tiles * inputs * outputs < kLeastSharedWork) threads = 1;
  // Both operands of a wide layer fit the second-level cache only in half a block.
  task.block = inputs + outputs >= 128 && tiles > kBlockTiles ? kBlockTiles / 2 : kBlockTiles;
  // Each group of tiles has sums of its own, which together stay in the last-level cache.
  int64_t groups = 1;
  while (2 * groups * size <= 1 << 20 && 2 * groups * task.block <= tiles && groups < 32) groups *= 2;
  const int64_t shares = divide_up(threads, groups), stride = round_up(size, kMostLanes);
  float* others = static_cast<float*>(thread_room(Room::kShared, (groups - 1) * stride * sizeof(float)));
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for schedule(static)
    for (int64_t index = 0; index < groups * shares; ++index) {
      const int64_t group = index / shares;
      active->convolution.sum_filter_gradients(task, tiles * group / groups, tiles * (group + 1) / groups, index % shares,
                                               shares, group ? others + (group - 1) * stride : at(out));
    }
#pragma omp for schedule(static) nowait
    for (int64_t first = 0; first < size; first += 1024)
      for (int64_t group = 1; group < groups; ++group)
        for (int64_t index = first; index < lesser(first + 1024, size); ++index)
          at(out)[index] += others[(group - 1) * stride + index];
  }
}

}  // namespace clk
