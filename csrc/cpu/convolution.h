// A 3 × 3 convolution and its filters' gradient by Winograd's transforms, on channels-last images.
// A block of tiles is transformed, multiplied and transformed back while it is in the cache. For
// each point, the sum over channels or over tiles is one small matrix product.
#pragma once

#include "convolution_points.h"

namespace clk::CLK_ISA {

using winograd::filter_point, winograd::kFilterPoints, winograd::kFilterSide;

// The input channels of one product of the convolution, and the output channels of one product of
// the filters' gradient.
constexpr int64_t kChunkInputs = 128, kChunkOutputs = 32;

// Cuts channels into panels, whose sizes are counted in vectors.
CLK_INLINE EvenParts panels_of(int64_t channels) {
  return EvenParts(divide_up(channels, kLanes), kTileVectors);
}

// One panel of the filters for one chunk of the input channels, where all of them are kept.
CLK_INLINE PointMatrices kept_points(const Convolution& task, const EvenParts& panels, int64_t panel, int64_t chunk) {
  const int64_t depth = lesser(kChunkInputs, task.filters.inputs), chunks = divide_up(task.filters.inputs, kChunkInputs);
  const int64_t size = PointMatrices::size(kFilterPoints, depth, panels.length(0) * kLanes);
  return {task.kept + (panel * chunks + chunk) * size, depth, panels.length(panel) * kLanes};
}

static int64_t kept_size(const Convolution& task) {
  const EvenParts panels = panels_of(task.filters.outputs);
  return panels.parts * divide_up(task.filters.inputs, kChunkInputs) *
         PointMatrices::size(kFilterPoints, lesser(kChunkInputs, task.filters.inputs), panels.length(0) * kLanes);
}

// Transforms one of `shares` shares of the filters into `task.kept`.
template <class FilterToPoints>
static void keep_filters(const Convolution& task, int64_t share, int64_t shares) {
  const EvenParts panels = panels_of(task.filters.outputs);
  const int64_t chunks = divide_up(task.filters.inputs, kChunkInputs);
  for (int64_t index = share; index < panels.parts * chunks; index += shares) {
    const int64_t panel = index / chunks, chunk = index % chunks, first = panels.begin(panel) * kLanes;
    filters_to_points<FilterToPoints>(task.filters, chunk * kChunkInputs, lesser(kChunkInputs, task.filters.inputs - chunk * kChunkInputs),
                      first, lesser(panels.length(panel) * kLanes, task.filters.outputs - first),
                      kept_points(task, panels, panel, chunk));
  }
}

// Computes one of `shares` shares of the output channels, for the tiles [begin, end).
template <class PatchToPoints, class FilterToPoints, class PointsToTile>
static void convolve(const Convolution& task, int64_t begin, int64_t end, int64_t share, int64_t shares) {
  constexpr int kSide = PatchToPoints::kTo, kPoints = kSide * kSide;
  const int64_t inputs = task.filters.inputs, outputs = task.filters.outputs;
  const EvenParts blocks(end - begin, task.block), panels = panels_of(outputs);
  const int64_t first_panel = panels.parts * share / shares, last_panel = panels.parts * (share + 1) / shares;
  if (first_panel == last_panel) return;
  // A narrow layer's operands are near already, and its products are too short to fetch beside.
  const bool fetches = inputs * outputs > 2000;
  const int64_t chunks = divide_up(inputs, kChunkInputs), deepest = lesser(kChunkInputs, inputs);
  const int64_t patches_size = PointMatrices::size(kPoints, blocks.length(0), deepest);
  const int64_t sums_size = PointMatrices::size(kPoints, blocks.length(0), panels.length(0) * kLanes);
  const int64_t filters_size = task.kept ? 0 : PointMatrices::size(kFilterPoints, deepest, panels.length(0) * kLanes);
  float* room = static_cast<float*>(
      thread_room(Room::kOperands, (sums_size + filters_size + chunks * patches_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const auto depth_of = [&](int64_t chunk) { return lesser(kChunkInputs, inputs - chunk * kChunkInputs); };
    const auto patches_of = [&](int64_t chunk) {
      return PointMatrices(room + sums_size + filters_size + chunk * patches_size, tiles, depth_of(chunk));
    };
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      images_to_points<PatchToPoints>(task.images, chunk * kChunkInputs, depth_of(chunk), top, tiles, patches_of(chunk));
    const int64_t steps = (last_panel - first_panel) * chunks * kPoints * divide_up(tiles, 8);
    // The pixels of several panels would have left the cache before the last one writes them.
    const int64_t written = panels.parts > 1 ? top : top + tiles;
    Images residual = task.output;
    residual.data = task.epilogue.residual;
    Prefetcher ahead[] = {pixels_of<PatchToPoints>(task.images, top + tiles, lesser(top + 2 * tiles, end), steps),
                          pixels_of<PointsToTile>(task.output, top, written, steps),
                          pixels_of<PointsToTile>(residual, top, written, steps)};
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
        if (!task.kept) filters_to_points<FilterToPoints>(task.filters, chunk * kChunkInputs, depth, first, count, filters);
        for (int point = 0; point < kPoints; ++point) {
          const PanelProduct<float> product = {{patches.at(point), patches.width, 1}, filters.at(filter_point(point, kSide)),
                                               sums.at(point), tiles, depth, width, width,
                                               chunk ? sums.at(point) : nullptr, width};
          Prefetcher next_filters(filters.at(filter_point(point + 1, kSide)), fetches * depth * width * sizeof(float), tiling.rows.parts);
          Prefetcher next_patches(patches.at(point + 1), fetches * patches.stride * sizeof(float), tiling.rows.parts);
          for (int64_t part = 0; part < tiling.rows.parts; ++part) {
            next_filters.step(), next_patches.step();
            for (Prefetcher& stream : ahead) stream.step();
            tiling.multiply(product, part);
          }
        }
      }
      points_to_images<PointsToTile>(task.output, task.epilogue, first, count, top, tiles, sums);
    }
  }
}

// Writes to `sums` [outputs, 9, inputs] the filters' gradient over the tiles [begin, end), for one
// of `shares` shares of the input channels.
template <class PatchToPoints, class TileToPoints, class PointsToFilter>
static void sum_filter_gradients(const FilterGradient& task, int64_t begin, int64_t end, int64_t share,
                                 int64_t shares, float* sums) {
  constexpr int kSide = PatchToPoints::kTo, kPoints = kSide * kSide;
  const int64_t inputs = task.images.channels, outputs = task.grads.channels;
  const EvenParts blocks(end - begin, task.block), panels = panels_of(inputs);
  const int64_t first_panel = panels.parts * share / shares, last_panel = panels.parts * (share + 1) / shares;
  if (first_panel == last_panel) return;
  const int64_t chunks = divide_up(outputs, kChunkOutputs), tallest = lesser(kChunkOutputs, outputs);
  // The gradients' points are kept only if another panel will need them.
  const bool keeps = last_panel - first_panel > 1;
  const int64_t patches_size = PointMatrices::size(kPoints, blocks.length(0), panels.length(0) * kLanes);
  const int64_t products_size = PointMatrices::size(kFilterPoints, tallest, panels.length(0) * kLanes);
  const int64_t grads_size = PointMatrices::size(kPoints, blocks.length(0), tallest);
  float* room = static_cast<float*>(thread_room(
      Room::kOperands, (patches_size + products_size + (keeps ? chunks : 1) * grads_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const int64_t steps = (last_panel - first_panel) * chunks * kPoints * divide_up(tallest, 8);
    const int64_t coming = lesser(top + 2 * tiles, end);
    Prefetcher ahead[] = {pixels_of<PatchToPoints>(task.images, top + tiles, coming, steps),
                          pixels_of<TileToPoints>(task.grads, top + tiles, coming, steps)};
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      const int64_t first = panels.begin(panel) * kLanes, width = panels.length(panel) * kLanes;
      const int64_t count = lesser(width, inputs - first);
      const PointMatrices patches(room, tiles, width);
      images_to_points<PatchToPoints>(task.images, first, count, top, tiles, patches);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t height = lesser(kChunkOutputs, outputs - chunk * kChunkOutputs);
        const PointMatrices products(room + patches_size, height, width);
        const PointMatrices grads(room + patches_size + products_size + keeps * chunk * grads_size, tiles, height);
        if (panel == first_panel)
          images_to_points<TileToPoints>(task.grads, chunk * kChunkOutputs, height, top, tiles, grads);
        const Tiling<float> tiling(height, width);
        float* const target = sums + chunk * kChunkOutputs * 9 * inputs + first;
        for (int point = 0; point < kPoints; ++point) {
          float* const out = products.at(filter_point(point, kSide));
          const bool is_first = point / kSide < kFilterSide && point % kSide < kFilterSide;
          const PanelProduct<float> product = {{grads.at(point), 1, grads.width}, patches.at(point), out,
                                               height, tiles, width, width, is_first ? nullptr : out, width};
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
            winograd::on_both_axes<PointsToFilter>(
                PointCursor{products.data + output * width + input, products.stride}, write);
          });
      }
    }
  }
}

namespace dense = winograd::dense;
namespace strided = winograd::strided;

constexpr ConvolutionKernels kDenseConvolution = {
    kept_size, keep_filters<dense::FilterToPoints>,
    convolve<dense::PatchToPoints, dense::FilterToPoints, dense::PointsToTile>,
    convolve<dense::PatchToPoints, dense::FilterToPoints, dense::PointsToTile>,
    sum_filter_gradients<dense::PatchToPoints, dense::TileToPoints, dense::PointsToFilter>};
constexpr ConvolutionKernels kStridedConvolution = {
    kept_size, keep_filters<strided::FilterToPoints>,
    convolve<strided::PatchToPoints, strided::FilterToPoints, strided::PointsToTile>,
    convolve<strided::GradientToPoints, strided::FilterToPoints, strided::PointsToGradient>,
    sum_filter_gradients<strided::PatchToPoints, strided::TileToPoints, strided::PointsToFilter>};

}  // namespace clk::CLK_ISA
