// A 3 × 3 convolution and its weight's gradient by Winograd's transforms, on channels-last images.
// A block of tiles is transformed, multiplied and transformed back while it is in the cache. For
// each of the 36 points, the sum over channels or over tiles is one small matrix product.
#pragma once

#include "product.h"
#include "winograd.h"

namespace clk::CLK_ISA {

using winograd::kPatch, winograd::kPoints, winograd::kTile, winograd::on_both_axes;

// The input channels of one product of the convolution, and the output channels of one product of
// the filters' gradient.
constexpr int64_t kChunkInputs = 128, kChunkOutputs = 32;

// A matrix [rows, width] for each point. One spare cache line after each keeps a transform's 36
// accesses out of each other's cache sets.
struct PointMatrices {
  float* data;
  int64_t width, stride;

  CLK_INLINE PointMatrices(float* data, int64_t rows, int64_t columns)
      : data(data), width(round_up(columns, kLanes)), stride(round_up(rows * width, 16) | 16) {}

  CLK_INLINE float* at(int point) const { return data + point * stride; }
  static CLK_INLINE int64_t size(int64_t rows, int64_t columns) {
    return kPoints * PointMatrices(nullptr, rows, columns).stride;
  }
};

// Reads or writes the 36 points of one element, in the order in which `on_both_axes` does.
// Stepping a pointer takes fewer registers than 36 offsets would.
struct PointReader {
  const float* next;
  int64_t stride;

  CLK_INLINE Float operator()(int, int) {
    const Float value = floats(next);
    next += stride;
    asm("" : "+r"(next));
    return value;
  }
};

struct PointWriter {
  float* next;
  int64_t stride;

  CLK_INLINE void operator()(int, int, Float value) {
    store(next, value);
    next += stride;
    asm("" : "+r"(next));
  }
};

// Walks over tiles: along a row of them, down an image, and from image to image.
struct TileCursor {
  int64_t height, width, sample, top, left;

  CLK_INLINE TileCursor(const ImageShape& shape, int64_t tile) : height(shape.height), width(shape.width) {
    const int64_t across = divide_up(width, kTile), down = divide_up(height, kTile);
    sample = tile / (across * down), top = tile / across % down * kTile, left = tile % across * kTile;
  }

  CLK_INLINE void advance() {
    if ((left += kTile) < width) return;
    left = 0;
    if ((top += kTile) >= height) top = 0, ++sample;
  }

  CLK_INLINE int64_t pixel() const { return (sample * height + top) * width + left; }

  // Bit 6·row + column says whether that pixel of the square around the tile is in the image.
  template <int Side>
  CLK_INLINE uint64_t inside() const {
    constexpr int kMargin = (Side - kTile) / 2;
    const auto bits = [](int64_t first, int64_t size, int step) CLK_LAMBDA {
      const uint64_t below = (uint64_t(1) << step * lesser<int64_t>(Side, size - first)) - 1;
      return first < 0 ? below >> step << step : below;
    };
    return bits(left - kMargin, width, 1) * (bits(top - kMargin, height, kPatch) & 0x41041041);
  }
};

// The pixels that the tiles [begin, end) cover, in whole rows of tiles.
CLK_INLINE Prefetcher pixels_of(const float* images, const ImageShape& shape, int64_t channels,
                                int64_t begin, int64_t end, int64_t steps) {
  if (!images || begin >= end) return {};
  const TileCursor first(shape, begin), last(shape, end - 1);
  const int64_t start = first.pixel() - first.left;
  const int64_t stop = last.pixel() - last.left + lesser<int64_t>(kTile + 1, shape.height - last.top) * shape.width;
  return {images + start * channels, (stop - start) * channels * int64_t(sizeof(float)), steps};
}

// Fills `to` with the points of `tiles` tiles, for `count` channels from `images` on.
template <class Transform>
static void images_to_points(const float* images, const ImageShape& shape, int64_t channels,
                             int64_t count, int64_t first_tile, int64_t tiles, PointMatrices to) {
  constexpr int kSide = Transform::kFrom, kMargin = (kSide - kTile) / 2;
  const int64_t line = shape.width * channels;
  TileCursor cursor(shape, first_tile);
  for (int64_t tile = 0; tile < tiles; ++tile, cursor.advance()) {
    const uint64_t inside = cursor.inside<kSide>();
    const float* corner = images + cursor.pixel() * channels - kMargin * (line + channels);
    for_each_vector(count, [&](int64_t channel, auto... rest) CLK_LAMBDA {
      const float* pixels = corner + channel;
      uint64_t mask = inside;
      asm("" : "+r"(mask));  // or its 36 bits would each be kept in memory
      const auto read = [&](int row, int column) CLK_LAMBDA {
        if (row && !column) pixels += line;
        return __builtin_expect(mask >> (row * kPatch + column) & 1, 1)
                   ? load_vector(pixels + column * channels, rest...) : Float{};
      };
      on_both_axes<Transform>(read, PointWriter{to.data + tile * to.width + channel, to.stride});
    });
  }
}

// Writes the output channels [first, first + count) of some tiles.
static void points_to_images(const Convolution& task, int64_t first, int64_t count, int64_t first_tile,
                             int64_t tiles, PointMatrices from) {
  const int64_t channels = task.filters.outputs, line = task.shape.width * channels;
  const Epilogue epilogue = task.epilogue;
  TileCursor cursor(task.shape, first_tile);
  for (int64_t tile = 0; tile < tiles; ++tile, cursor.advance()) {
    const uint64_t inside = cursor.inside<kTile>();
    const int64_t corner = cursor.pixel() * channels + first;
    float* const output = task.output;
    for_each_vector(count, [&](int64_t channel, auto... rest) CLK_LAMBDA {
      const auto transform = [&](auto finish) CLK_LAMBDA {
        // The points were stored column by column, so their transform comes out transposed.
        const auto write = [&](int column, int row, Float value) CLK_LAMBDA {
          const int64_t index = corner + row * line + column * channels + channel;
          if (__builtin_expect(inside >> (row * kPatch + column) & 1, 1))
            store(output + index, finish(value, index), rest...);
        };
        on_both_axes<winograd::PointsToTile>(
            PointReader{from.data + tile * from.width + channel, from.stride}, write);
      };
      if (!epilogue.scale && !epilogue.bias && !epilogue.residual && !epilogue.relu)
        return transform([](Float value, int64_t) CLK_LAMBDA { return value; });
      const Float scale = epilogue.scale ? load_vector(epilogue.scale + first + channel, rest...) : Float{} + 1;
      const Float bias = epilogue.bias ? load_vector(epilogue.bias + first + channel, rest...) : Float{};
      transform([&](Float value, int64_t index) CLK_LAMBDA {
        value = value * scale + bias;
        if (epilogue.residual) value += load_vector(epilogue.residual + index, rest...);
        return epilogue.relu ? (value < 0.0f ? Float{} : value) : value;
      });
    });
  }
}

// Fills `to` with the points [inputs, outputs] of a part of the filters.
static void filters_to_points(const Filters& all, int64_t first_input, int64_t inputs, int64_t first_output,
                              int64_t outputs, PointMatrices to) {
  const float* data = all.data + first_input * all.input_stride + first_output * all.output_stride;
  const auto transform = [&](int64_t input, int64_t output, auto tap) CLK_LAMBDA {
    const auto read = [&](int row, int column) CLK_LAMBDA { return tap(3 * row + column); };
    on_both_axes<winograd::FilterToPoints>(read, PointWriter{to.data + input * to.width + output, to.stride});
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
          transpose_rows<true>(from + tap * all.tap_stride, all.output_stride, width, height, lanes + tap * by_tap, kLanes);
      } else {  // Each filter's nine taps are consecutive, and may run backwards.
        const int64_t last = all.tap_stride < 0 ? 8 : 0, runs = all.input_stride == 9 ? 1 : height;
        for (int64_t run = 0; run < runs; ++run)
          transpose_rows<true>(from - last + run * all.input_stride, all.output_stride, width,
                               9 * height / runs, lanes + run * 9 * kLanes, kLanes);
        taps += last * kLanes, by_input = 9 * kLanes, by_tap = all.tap_stride * kLanes;
      }
      for (int64_t input = 0; input < height; ++input)
        transform(top + input, output, [&](int tap) CLK_LAMBDA { return floats(taps + input * by_input + tap * by_tap); });
    }
}

// Cuts channels into panels, whose sizes are counted in vectors.
CLK_INLINE EvenParts panels_of(int64_t channels) {
  return EvenParts(divide_up(channels, kLanes), kTileVectors);
}

// One panel of the filters for one chunk of the input channels, where all of them are kept.
CLK_INLINE PointMatrices kept_points(const Convolution& task, const EvenParts& panels, int64_t panel, int64_t chunk) {
  const int64_t depth = lesser(kChunkInputs, task.filters.inputs), chunks = divide_up(task.filters.inputs, kChunkInputs);
  const int64_t size = PointMatrices::size(depth, panels.length(0) * kLanes);
  return {task.kept + (panel * chunks + chunk) * size, depth, panels.length(panel) * kLanes};
}

static int64_t kept_size(const Convolution& task) {
  const EvenParts panels = panels_of(task.filters.outputs);
  return panels.parts * divide_up(task.filters.inputs, kChunkInputs) *
         PointMatrices::size(lesser(kChunkInputs, task.filters.inputs), panels.length(0) * kLanes);
}

// Transforms one of `shares` shares of the filters into `task.kept`.
static void keep_filters(const Convolution& task, int64_t share, int64_t shares) {
  const EvenParts panels = panels_of(task.filters.outputs);
  const int64_t chunks = divide_up(task.filters.inputs, kChunkInputs);
  for (int64_t index = share; index < panels.parts * chunks; index += shares) {
    const int64_t panel = index / chunks, chunk = index % chunks, first = panels.begin(panel) * kLanes;
    filters_to_points(task.filters, chunk * kChunkInputs, lesser(kChunkInputs, task.filters.inputs - chunk * kChunkInputs),
                      first, lesser(panels.length(panel) * kLanes, task.filters.outputs - first),
                      kept_points(task, panels, panel, chunk));
  }
}

// Computes one of `shares` shares of the output channels, for the tiles [begin, end).
static void convolve(const Convolution& task, int64_t begin, int64_t end, int64_t share, int64_t shares) {
  const int64_t inputs = task.filters.inputs, outputs = task.filters.outputs;
  const EvenParts blocks(end - begin, kBlockTiles), panels = panels_of(outputs);
  const int64_t first_panel = panels.parts * share / shares, last_panel = panels.parts * (share + 1) / shares;
  if (first_panel == last_panel) return;
  // A narrow layer's operands are near already, and its products are too short to fetch beside.
  const bool fetches = inputs * outputs > 2000;
  const int64_t chunks = divide_up(inputs, kChunkInputs), deepest = lesser(kChunkInputs, inputs);
  const int64_t patches_size = PointMatrices::size(blocks.length(0), deepest);
  const int64_t sums_size = PointMatrices::size(blocks.length(0), panels.length(0) * kLanes);
  const int64_t filters_size = task.kept ? 0 : PointMatrices::size(deepest, panels.length(0) * kLanes);
  float* room = static_cast<float*>(
      thread_room(Room::kOperands, (sums_size + filters_size + chunks * patches_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const auto depth_of = [&](int64_t chunk) { return lesser(kChunkInputs, inputs - chunk * kChunkInputs); };
    const auto patches_of = [&](int64_t chunk) {
      return PointMatrices(room + sums_size + filters_size + chunk * patches_size, tiles, depth_of(chunk));
    };
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      images_to_points<winograd::PatchToPoints>(task.images + chunk * kChunkInputs, task.shape, inputs,
                                                depth_of(chunk), top, tiles, patches_of(chunk));
    const int64_t steps = (last_panel - first_panel) * chunks * kPoints * divide_up(tiles, 8);
    const int64_t written = lesser(top + (last_panel - first_panel > 1 ? 0 : tiles), end);
    Prefetcher ahead[] = {pixels_of(task.images, task.shape, inputs, top + tiles, lesser(top + 2 * tiles, end), steps),
                          pixels_of(task.output, task.shape, outputs, top, written, steps),
                          pixels_of(task.epilogue.residual, task.shape, outputs, top, written, steps)};
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      const int64_t first = panels.begin(panel) * kLanes, width = panels.length(panel) * kLanes;
      const int64_t count = lesser(width, outputs - first);
      const PointMatrices sums(room, tiles, width);
      const Tiling<float> tiling(tiles, width);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t depth = depth_of(chunk);
        const PointMatrices patches = patches_of(chunk);
        const PointMatrices filters = task.kept ? kept_points(task, panels, panel, chunk)
                                                : PointMatrices(room + sums_size, depth, width);
        if (!task.kept) filters_to_points(task.filters, chunk * kChunkInputs, depth, first, count, filters);
        for (int point = 0; point < kPoints; ++point) {
          const PanelProduct<float> product = {{patches.at(point), patches.width, 1}, filters.at(point),
                                               sums.at(point), tiles, depth, width, width,
                                               chunk ? sums.at(point) : nullptr, width};
          Prefetcher next_filters(filters.at(point + 1), fetches * depth * width * sizeof(float), tiling.rows.parts);
          Prefetcher next_patches(patches.at(point + 1), fetches * patches.stride * sizeof(float), tiling.rows.parts);
          for (int64_t part = 0; part < tiling.rows.parts; ++part) {
            next_filters.step(), next_patches.step();
            for (Prefetcher& stream : ahead) stream.step();
            tiling.multiply(product, part);
          }
        }
      }
      points_to_images(task, first, count, top, tiles, sums);
    }
  }
}

// Writes to `sums` [outputs, 9, inputs] the filters' gradient over the tiles [begin, end), for one
// of `shares` shares of the input channels.
static void sum_filter_gradients(const FilterGradient& task, int64_t begin, int64_t end, int64_t share,
                                 int64_t shares, float* sums) {
  const int64_t inputs = task.inputs, outputs = task.outputs;
  const EvenParts blocks(end - begin, task.block), panels = panels_of(inputs);
  const int64_t first_panel = panels.parts * share / shares, last_panel = panels.parts * (share + 1) / shares;
  if (first_panel == last_panel) return;
  const int64_t chunks = divide_up(outputs, kChunkOutputs), tallest = lesser(kChunkOutputs, outputs);
  // The gradients' points are kept only if another panel will need them.
  const bool keeps = last_panel - first_panel > 1;
  const int64_t patches_size = PointMatrices::size(blocks.length(0), panels.length(0) * kLanes);
  const int64_t products_size = PointMatrices::size(tallest, panels.length(0) * kLanes);
  const int64_t grads_size = PointMatrices::size(blocks.length(0), tallest);
  float* room = static_cast<float*>(thread_room(
      Room::kOperands, (patches_size + products_size + (keeps ? chunks : 1) * grads_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const int64_t steps = (last_panel - first_panel) * chunks * kPoints * divide_up(tallest, 8);
    const int64_t coming = lesser(top + 2 * tiles, end);
    Prefetcher ahead[] = {pixels_of(task.images, task.shape, inputs, top + tiles, coming, steps),
                          pixels_of(task.grads, task.shape, outputs, top + tiles, coming, steps)};
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      const int64_t first = panels.begin(panel) * kLanes, width = panels.length(panel) * kLanes;
      const int64_t count = lesser(width, inputs - first);
      const PointMatrices patches(room, tiles, width);
      images_to_points<winograd::PatchToPoints>(task.images + first, task.shape, inputs, count, top, tiles, patches);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t height = lesser(kChunkOutputs, outputs - chunk * kChunkOutputs);
        const PointMatrices products(room + patches_size, height, width);
        const PointMatrices grads(room + patches_size + products_size + keeps * chunk * grads_size, tiles, height);
        if (panel == first_panel)
          images_to_points<winograd::TileToPoints>(task.grads + chunk * kChunkOutputs, task.shape, outputs,
                                                   height, top, tiles, grads);
        const Tiling<float> tiling(height, width);
        float* const target = sums + chunk * kChunkOutputs * 9 * inputs + first;
        for (int point = 0; point < kPoints; ++point) {
          const PanelProduct<float> product = {{grads.at(point), 1, grads.width}, patches.at(point),
                                               products.at(point), height, tiles, width, width};
          Prefetcher next_grads(grads.at(point + 1), keeps * grads.stride * sizeof(float), tiling.rows.parts);
          if (keeps) {
            const int64_t row = 9 * height * point / kPoints;
            prefetch_rows(target + row * inputs, inputs, 9 * height * (point + 1) / kPoints - row, count);
          }
          for (int64_t part = 0; part < tiling.rows.parts; ++part) {
            next_grads.step();
            for (Prefetcher& stream : ahead) stream.step();
            tiling.multiply(product, part);
          }
        }
        for (int64_t output = 0; output < height; ++output)
          for_each_vector(count, [&](int64_t input, auto... rest) CLK_LAMBDA {
            const auto write = [&](int column, int row, Float value) CLK_LAMBDA {
              float* to = target + (9 * output + 3 * row + column) * inputs + input;
              store(to, block ? value + load_vector(to, rest...) : value, rest...);
            };
            on_both_axes<winograd::PointsToFilter>(
                PointReader{products.data + output * width + input, products.stride}, write);
          });
      }
    }
  }
}

}  // namespace clk::CLK_ISA
