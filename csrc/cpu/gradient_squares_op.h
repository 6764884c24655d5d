// Host side: spreads the squares of per-sample gradients over groups of samples and over threads.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "row_ops.h"

namespace clk {

// `Activations` as Python passes them: the address, the channels and the three strides.
using ActivationsArgument = std::tuple<uintptr_t, int64_t, int64_t, int64_t, int64_t>;
using AxisArgument = std::array<int64_t, 6>;

// Floats that start on a cache line, and are not initialised.
class AlignedFloats {
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;

 public:
  explicit AlignedFloats(int64_t count) : lines_(new Line[count / 16 + 1]) {}
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }
};

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Each element of the total gets its samples in order, so the threads do not change the result.
inline void gradient_squares(uintptr_t total, ActivationsArgument inputs, ActivationsArgument grads,
                             int64_t samples, AxisArgument vertical, AxisArgument horizontal,
                             int threads) {
  // With 64 output channels this many positions take 256 kB, which stays in the second-level cache.
  constexpr int64_t kMostPositions = 1024;
  // A piece of work covers this many columns of the total or more, so that it adds whole vectors.
  constexpr int64_t kLeastColumns = 48;
  // The inputs of this many positions stay in the cache while each block takes its channels.
  constexpr int64_t kPackedAtOnce = 64;
  const auto activations = [](const ActivationsArgument& argument) {
    const auto [address, channels, by_sample, by_channel, by_position] = argument;
    return Activations{at(address), channels, by_sample, by_channel, by_position};
  };
  const auto axis = [](const AxisArgument& a) { return ConvolutionAxis{a[0], a[1], a[2], a[3], a[4], a[5]}; };
  GradientSquares whole = {activations(inputs), activations(grads), axis(vertical), axis(horizontal),
                           samples, nullptr, at(total)};
  const GradientSquaresKernels& kernels = active->gradient_squares;
  const int64_t input_positions = whole.vertical.inputs * whole.horizontal.inputs;
  const int64_t positions = whole.vertical.outputs * whole.horizontal.outputs;
  const int64_t taps = whole.vertical.taps * whole.horizontal.taps;
  const int64_t group = std::clamp<int64_t>(kMostPositions / positions, 1, samples);
  const int64_t blocks = divide_up(whole.inputs.channels, kInputBlock);
  const int64_t piece_blocks = divide_up(kLeastColumns, kInputBlock * taps);
  const int64_t pieces = divide_up(blocks, piece_blocks);
  const int64_t panels = divide_up(whole.grads.channels, kernels.panel);
  const int64_t stretches = divide_up(input_positions, kPackedAtOnce);
  const int64_t panel_size = group * positions * kernels.panel;
  const int64_t thread_size = panel_size + piece_blocks * kInputBlock * taps * kernels.panel;
  threads = int(lesser<int64_t>(threads, panels * pieces));
  // Allocated here, because an exception cannot leave a parallel region.
  const AlignedFloats packed_inputs(group * blocks * input_positions * kInputBlock);
  const AlignedFloats workspaces(threads * thread_size);
  whole.packed_inputs = packed_inputs.data();
  int64_t taken = 0;
#pragma omp parallel num_threads(threads)
  {
    int64_t thread;
#pragma omp atomic capture
    thread = taken++;
    float* packed_grads = workspaces.data() + thread * thread_size;
    for (int64_t first = 0; first < samples; first += group) {
      GradientSquares task = whole;
      task.samples = lesser(group, samples - first);
      task.inputs.data += first * task.inputs.sample_stride;
      task.grads.data += first * task.grads.sample_stride;
#pragma omp for schedule(static)
      for (int64_t index = 0; index < task.samples * stretches; ++index) {
        const int64_t begin = index % stretches * kPackedAtOnce;
        kernels.pack_inputs(task, index / stretches, begin, lesser(begin + kPackedAtOnce, input_positions));
      }
      int64_t packed_output = -1;
      // A guided schedule gives a thread consecutive pieces, which share a packed panel.
#pragma omp for schedule(guided)
      for (int64_t index = 0; index < panels * pieces; ++index) {
        const int64_t output = index / pieces * kernels.panel, begin = index % pieces * piece_blocks;
        if (output != packed_output) kernels.pack_grads(task, packed_output = output, packed_grads);
        kernels.add_blocks(task, output, packed_grads, begin, lesser(begin + piece_blocks, blocks),
                           packed_grads + panel_size);
      }
    }
  }
}

}  // namespace clk
