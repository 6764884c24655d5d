// Moving blocks of channels-last images and of filters to Winograd's points, and back.
#pragma once

#include "product.h"
#include "winograd.h"

namespace clk::CLK_ISA {

// A matrix [rows, width] for each point. They lie an odd number of cache lines apart, which keeps
// the accesses of one transform out of each other's cache sets.
struct PointMatrices {
  float* data;
  int64_t width, stride;

  CLK_INLINE PointMatrices(float* data, int64_t rows, int64_t columns)
      : data(data), width(round_up(columns, kLanes)), stride(round_up(rows * width, 16) | 16) {}

  CLK_INLINE float* at(int point) const { return data + point * stride; }
  static CLK_INLINE int64_t size(int points, int64_t rows, int64_t columns) {
    return points * PointMatrices(nullptr, rows, columns).stride;
  }
};

// Reads or writes the points of one element, one after another. Points are thus stored column by
// column, and what is made of them comes out transposed.
struct PointCursor {
  float* next;
  int64_t stride;

  CLK_INLINE float* step() {
    float* current = next;
    next += stride;
    asm("" : "+r"(next));  // Otherwise the compiler would keep an offset for each point in memory.
    return current;
  }

  CLK_INLINE Float operator()(int, int) { return floats(step()); }
  CLK_INLINE void operator()(int, int, Float value) { store(step(), value); }
};

// Walks over the squares of `Side` pixels that a transform reads or writes: along a row of tiles,
// down an image, and from image to image.
template <class Transform, int Side>
struct Window {
  static constexpr int kStep = Transform::kStep, kMargin = Transform::kMargin;
  Images images;
  int64_t sample, top, left;

  CLK_INLINE Window(const Images& images, int64_t tile) : images(images) {
    const int64_t across = divide_up(images.width, kStep), down = divide_up(images.height, kStep);
    sample = tile / (across * down), top = tile / across % down * kStep, left = tile % across * kStep;
  }

  CLK_INLINE void advance() {
    if ((left += kStep) < images.width) return;
    left = 0;
    if ((top += kStep) >= images.height) top = 0, ++sample;
  }

  CLK_INLINE int64_t line() const { return images.width * images.channels; }
  CLK_INLINE int64_t line_start() const { return (sample * images.height + top) * line(); }
  CLK_INLINE int64_t corner() const { return line_start() - kMargin * line() + (left - kMargin) * images.channels; }

  // A bit for each row or column of the square that lies in the image.
  static CLK_INLINE uint32_t inside(int64_t position, int64_t size) {
    const uint32_t below = (1u << lesser<int64_t>(Side, size - position + kMargin)) - 1;
    return position < kMargin ? below & ~1u : below;
  }
  CLK_INLINE uint32_t rows() const { return inside(top, images.height); }
  CLK_INLINE uint32_t columns() const { return inside(left, images.width); }
};

// Fetches the pixels of the tiles [begin, end), in whole rows of tiles.
template <class Transform>
CLK_INLINE Prefetcher pixels_of(const Images& images, int64_t begin, int64_t end, int64_t steps) {
  if (!images.data || begin >= end) return {};
  const Window<Transform, 0> first(images, begin), last(images, end - 1);
  const int64_t stop = last.line_start() + lesser<int64_t>(Transform::kStep, images.height - last.top) * last.line();
  return {images.data + first.line_start(), (stop - first.line_start()) * int64_t(sizeof(float)), steps};
}

// Fills `to` with the points of some tiles, for the channels [first, first + count).
template <class Transform>
static void images_to_points(const Images& images, int64_t first, int64_t count, int64_t first_tile,
                             int64_t tiles, PointMatrices to) {
  Window<Transform, Transform::kFrom> window(images, first_tile);
  const int64_t channels = images.channels, line = window.line();
  // The padding is read from memory. If the compiler knew its value, it would branch on each pixel.
  alignas(64) static constexpr float kZeros[kLanes] = {};
  const float* padding = kZeros;
  asm("" : "+r"(padding));
  for (int64_t tile = 0; tile < tiles; ++tile, window.advance()) {
    const uint32_t rows = window.rows(), columns = window.columns();
    const float* corner = window.images.data + window.corner() + first;
    // Unless the image ends within a tile, only the pixels around the tile can lie outside.
    constexpr uint32_t kWithin = ((1u << Transform::kStep) - 1) << Transform::kMargin;
    const auto transform = [&](auto known) CLK_LAMBDA {
      for_each_vector(count, [&](int64_t channel, auto... rest) CLK_LAMBDA {
        const float* pixel = nullptr;
        const auto read = [&](int row, int column) CLK_LAMBDA {
          pixel = column ? pixel + channels : corner + row * line + channel;
          asm("" : "+r"(pixel));
          const bool inside = (rows | known) >> row & (columns | known) >> column & 1;
          return load_vector(inside ? pixel : padding, rest...);
        };
        winograd::on_both_axes<Transform>(read, PointCursor{to.data + tile * to.width + channel, to.stride});
      });
    };
    if ((rows & columns & kWithin) == kWithin) transform(std::integral_constant<uint32_t, kWithin>{});
    else transform(std::integral_constant<uint32_t, 0>{});
  }
}

// The inverse, with the epilogue applied to each pixel.
template <class Transform>
static void points_to_images(const Images& images, const Epilogue epilogue, int64_t first, int64_t count,
                             int64_t first_tile, int64_t tiles, PointMatrices from) {
  Window<Transform, Transform::kTo> window(images, first_tile);
  const int64_t channels = images.channels, line = window.line();
  float* const output = images.data;
  for (int64_t tile = 0; tile < tiles; ++tile, window.advance()) {
    const uint32_t rows = window.rows(), columns = window.columns();
    const int64_t corner = window.corner() + first;
    for_each_vector(count, [&](int64_t channel, auto... rest) CLK_LAMBDA {
      const auto transform = [&](auto finish) CLK_LAMBDA {
        int64_t start = corner + channel;
        uint32_t inside = 0;
        const auto write = [&](int column, int row, Float value) CLK_LAMBDA {
          if (!column) {
            start += row ? line : 0, inside = rows >> row & 1 ? columns : 0;
            asm("" : "+r"(inside), "+r"(start));
          }
          const int64_t index = start + column * channels;
          if (__builtin_expect(inside >> column & 1, 1)) store(output + index, finish(value, index), rest...);
        };
        winograd::on_both_axes<Transform>(PointCursor{from.data + tile * from.width + channel, from.stride}, write);
      };
      if (!epilogue.scale && !epilogue.bias && !epilogue.residual && !epilogue.relu)
        return transform([](Float value, int64_t) CLK_LAMBDA { return value; });
      const Float scale = epilogue.scale ? load_vector(epilogue.scale + first + channel, rest...) : Float{} + 1;
      const Float bias = epilogue.bias ? load_vector(epilogue.bias + first + channel, rest...) : Float{};
      const Float least = Float{} + (epilogue.relu ? 0.0f : -INFINITY);
      transform([&](Float value, int64_t index) CLK_LAMBDA {
        value = value * scale + bias;
        if (epilogue.residual) value += load_vector(epilogue.residual + index, rest...);
        return value < least ? least : value;  // NaN stays, as in torch
      });
    });
  }
}

// Fills `to` with the points [inputs, outputs] of a part of the filters.
template <class Transform>
static void filters_to_points(const Filters& all, int64_t first_input, int64_t inputs, int64_t first_output,
                              int64_t outputs, PointMatrices to) {
  const float* data = all.data + first_input * all.input_stride + first_output * all.output_stride;
  const auto transform = [&](int64_t input, int64_t output, auto tap) CLK_LAMBDA {
    const auto read = [&](int row, int column) CLK_LAMBDA { return tap(3 * row + column); };
    winograd::on_both_axes<Transform>(read, PointCursor{to.data + input * to.width + output, to.stride});
  };
  if (all.output_stride == 1) {
    for (int64_t input = 0; input < inputs; ++input)
      for_each_vector(outputs, [&](int64_t output, auto... rest) CLK_LAMBDA {
        const float* taps = data + input * all.input_stride + output;
        transform(input, output, [&](int tap) CLK_LAMBDA {
          __builtin_prefetch(taps + tap * all.tap_stride + 2 * all.input_stride);
          return load_vector(taps + tap * all.tap_stride, rest...);
        });
      });
    return;
  }
  // Otherwise a few inputs' taps are first transposed, so that the outputs become the lanes.
  alignas(64) float lanes[9 * kLanes * kLanes];
  for (int64_t output = 0; output < outputs; output += kLanes)
    for (int64_t top = 0; top < inputs; top += kLanes) {
      const int64_t width = lesser<int64_t>(kLanes, outputs - output), height = lesser<int64_t>(kLanes, inputs - top);
      const float* from = data + top * all.input_stride + output * all.output_stride;
      const float* taps = lanes;
      int64_t by_input = kLanes, by_tap = kLanes * kLanes;
      if (all.input_stride == 1) {
        for (int tap = 0; tap < 9; ++tap)
          transpose_rows<true>(from + tap * all.tap_stride, all.output_stride, width, height,
                               lanes + tap * by_tap, kLanes);
      } else {  // Each filter's nine taps are consecutive, and may run backwards.
        const int64_t last = all.tap_stride < 0 ? 8 : 0, runs = all.input_stride == 9 ? 1 : height;
        for (int64_t run = 0; run < runs; ++run)
          transpose_rows<true>(from - last + run * all.input_stride, all.output_stride, width,
                               9 * height / runs, lanes + run * 9 * kLanes, kLanes);
        taps += last * kLanes, by_input = 9 * kLanes, by_tap = all.tap_stride * kLanes;
      }
      for (int64_t input = 0; input < height; ++input)
        transform(top + input, output,
                  [&](int tap) CLK_LAMBDA { return floats(taps + input * by_input + tap * by_tap); });
    }
}

}  // namespace clk::CLK_ISA
