// The squares of a convolution's per-sample weight gradients. A tile of one sample's gradient is
// summed over positions in registers and squared there, so the gradient never reaches memory.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

// With kInputBlock rows, the sums take 24 of the 32 registers of AVX-512, or 12 of the usual 16.
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2, kOutputPanel = kPanelVectors * kLanes;

// Copies the input positions [begin, end) of one sample. Channels past the last become zeros.
static void pack_inputs(const GradientSquares& task, int64_t sample, int64_t begin, int64_t end) {
  const Activations inputs = task.inputs;
  const int64_t positions = task.vertical.inputs * task.horizontal.inputs;
  const int64_t blocks = (inputs.channels + kInputBlock - 1) / kInputBlock;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * kInputBlock, count = inputs.channels - first;
    const float* from = inputs.data + sample * inputs.sample_stride + first * inputs.channel_stride;
    float* to = task.packed_inputs + (sample * blocks + block) * positions * kInputBlock;
    if (inputs.channel_stride == 1 && count >= kInputBlock) {
      for (int64_t p = begin; p < end; ++p)
        memcpy(to + p * kInputBlock, from + p * inputs.position_stride, sizeof(float) * kInputBlock);
      continue;
    }
    for (int64_t p = begin; p < end; ++p) {
      CLK_UNROLL
      for (int c = 0; c < kInputBlock; ++c)
        to[p * kInputBlock + c] =
            c < count ? from[p * inputs.position_stride + c * inputs.channel_stride] : 0.0f;
    }
  }
}

// Copies one panel of output channels to [samples, positions, kOutputPanel].
static void pack_grads(const GradientSquares& task, int64_t first_output, float* packed) {
  const Activations grads = task.grads;
  const int64_t positions = task.vertical.outputs * task.horizontal.outputs;
  const int64_t width = lesser<int64_t>(kOutputPanel, grads.channels - first_output);
  for (int64_t sample = 0; sample < task.samples; ++sample) {
    const float* from = grads.data + sample * grads.sample_stride + first_output * grads.channel_stride;
    float* to = packed + sample * positions * kOutputPanel;
    if (grads.channel_stride == 1) {
      for (int64_t p = 0; p < positions; ++p)
        for_each_vector(width, [&](int64_t c, auto... count) {
          store(to + p * kOutputPanel + c, floats(from + p * grads.position_stride + c, count...));
        });
      continue;
    }
    for (int64_t c = 0; c < width; c += kLanes)
      for_each_vector(positions, [&](int64_t p, auto... count) {
        Float square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = floats(from + lesser(c + lane, width - 1) * grads.channel_stride + p, count...);
        transpose(square);
        for (int row = 0; row < lesser<int64_t>(kLanes, positions - p); ++row)
          store(to + (p + row) * kOutputPanel + c, square[row]);
      });
  }
}

// The output positions at which a tap reads the image and not its padding, and the input position
// that the first of them reads. Skipping the padding saves 31% of the products on a 4 × 4 image.
struct TapRange {
  int64_t first_output, first_input, count;

  CLK_INLINE TapRange(const ConvolutionAxis& axis, int64_t tap) {
    first_output = 0, first_input = tap * axis.dilation - axis.padding;
    while (first_input < 0) ++first_output, first_input += axis.stride;
    count = axis.outputs - first_output;
    while (count > 0 && first_input + (count - 1) * axis.stride >= axis.inputs) --count;
  }
};

// One sample, and one block of input channels. `squares` is [Rows, taps, kOutputPanel].
template <int Rows, int Vectors>
static void square_tiles(const GradientSquares& task, const float* inputs, const float* grads,
                         float* squares) {
  const ConvolutionAxis &vertical = task.vertical, &horizontal = task.horizontal;
  const int64_t row_stride = vertical.taps * horizontal.taps * kOutputPanel;
  const int64_t input_step = horizontal.stride * kInputBlock;
  const int64_t input_line = vertical.stride * horizontal.inputs * kInputBlock;
  const int64_t grad_line = horizontal.outputs * kOutputPanel;
  for (int64_t tap_row = 0; tap_row < vertical.taps; ++tap_row) {
    const TapRange down(vertical, tap_row);
    for (int64_t tap = 0; tap < horizontal.taps; ++tap, squares += kOutputPanel) {
      const TapRange across(horizontal, tap);
      if (down.count <= 0 || across.count <= 0) continue;
      const float* x0 = inputs + (down.first_input * horizontal.inputs + across.first_input) * kInputBlock;
      const float* g0 = grads + down.first_output * grad_line + across.first_output * kOutputPanel;
      Float sums[Rows][Vectors] = {};
      int64_t line = 0;
      do {
        const float *x = x0 + line * input_line, *g = g0 + line * grad_line;
        const float* end = g + across.count * kOutputPanel;
        do {
          Float grad[Vectors];
          CLK_UNROLL
          for (int v = 0; v < Vectors; ++v) grad[v] = floats(g + v * kLanes);
          CLK_UNROLL
          for (int r = 0; r < Rows; ++r) {
            CLK_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[r][v] += x[r] * grad[v];
          }
          x += input_step, g += kOutputPanel;
        } while (g != end);
      } while (++line < down.count);
      CLK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        CLK_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* square = squares + r * row_stride + v * kLanes;
          store(square, floats(square) + sums[r][v] * sums[r][v]);
        }
      }
    }
  }
}

template <int Rows, int Vectors = kPanelVectors>
CLK_INLINE auto tiles_of_width(int64_t outputs) {
  if constexpr (Vectors > 1)
    if (outputs <= (Vectors - 1) * kLanes) return tiles_of_width<Rows, Vectors - 1>(outputs);
  return &square_tiles<Rows, Vectors>;
}

// Adds to the total for one packed panel of output channels and the input blocks [begin, end).
// `squares` has room for [blocks × kInputBlock × taps, kOutputPanel].
static void add_gradient_squares(const GradientSquares& task, int64_t first_output,
                                 const float* packed, int64_t begin, int64_t end, float* squares) {
  const int64_t channels = task.inputs.channels, taps = task.vertical.taps * task.horizontal.taps;
  const int64_t blocks = (channels + kInputBlock - 1) / kInputBlock;
  const int64_t block_size = task.vertical.inputs * task.horizontal.inputs * kInputBlock;
  const int64_t panel_size = task.vertical.outputs * task.horizontal.outputs * kOutputPanel;
  const int64_t outputs = lesser<int64_t>(kOutputPanel, task.grads.channels - first_output);
  const int64_t columns = (lesser(end * kInputBlock, channels) - begin * kInputBlock) * taps;
  float* total = task.total + (first_output * channels + begin * kInputBlock) * taps;
  const auto whole = tiles_of_width<kInputBlock>(outputs), partial = tiles_of_width<4>(outputs);
  memset(squares, 0, sizeof(float) * (end - begin) * kInputBlock * taps * kOutputPanel);
  for (int64_t sample = 0; sample < task.samples; ++sample) {
    // The rows of the total are far apart, so a few of them are fetched beside each sample's work.
    for (int64_t row = sample; row < outputs; row += task.samples)
      for (int64_t column = 0; column < columns + 15; column += 16)
        __builtin_prefetch(total + row * channels * taps + lesser(column, columns - 1), 1, 2);
    for (int64_t block = begin; block < end; ++block)
      (channels - block * kInputBlock > 4 ? whole : partial)(
          task, task.packed_inputs + (sample * blocks + block) * block_size,
          packed + sample * panel_size, squares + (block - begin) * kInputBlock * taps * kOutputPanel);
  }
  for (int64_t top = 0; top < outputs; top += kLanes)
    for (int64_t column = 0; column < columns; column += kLanes) {
      // A last vector that would be partial moves back, and adds zeros where it overlaps.
      const int64_t start = columns < kLanes ? 0 : lesser(column, columns - kLanes);
      Float square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool fresh = start + lane >= column && start + lane < columns;
        square[lane] = fresh ? floats(squares + (start + lane) * kOutputPanel + top) : Float{};
      }
      transpose(square);
      for (int row = 0; row < lesser<int64_t>(kLanes, outputs - top); ++row) {
        float* to = total + (top + row) * channels * taps + start;
        if (columns < kLanes) store(to, floats(to, columns) + square[row], columns);
        else store(to, floats(to) + square[row]);
      }
    }
}

}  // namespace clk::CLK_ISA
