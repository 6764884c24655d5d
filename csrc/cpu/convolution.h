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

// The filters are transformed in pieces: one panel of the outputs for one chunk of the inputs.
struct FilterPieces {
  Filters filters;
  EvenParts panels;
  int64_t chunks, size;

  CLK_INLINE explicit FilterPieces(const Filters& filters)
      : filters(filters), panels(panels_of(filters.outputs)), chunks(divide_up(filters.inputs, kChunkInputs)),
        size(PointMatrices::size(kFilterPoints, depth(0), width(0))) {}

  CLK_INLINE int64_t depth(int64_t chunk) const { return lesser(kChunkInputs, filters.inputs - chunk * kChunkInputs); }
  CLK_INLINE int64_t first(int64_t panel) const { return panels.begin(panel) * kLanes; }
  CLK_INLINE int64_t width(int64_t panel) const { return panels.length(panel) * kLanes; }
  CLK_INLINE int64_t count(int64_t panel) const { return lesser(width(panel), filters.outputs - first(panel)); }

  CLK_INLINE PointMatrices kept(float* all, int64_t panel, int64_t chunk) const {
    return {all + (panel * chunks + chunk) * size, depth(chunk), width(panel)};
  }

  template <class FilterToPoints>
  CLK_INLINE void transform(int64_t panel, int64_t chunk, PointMatrices to) const {
    filters_to_points<FilterToPoints>(filters, chunk * kChunkInputs, depth(chunk), first(panel), count(panel), to);
  }
};

static int64_t kept_size(const Convolution& task) {
  const FilterPieces pieces(task.filters);
  return pieces.panels.parts * pieces.chunks * pieces.size;
}

// Transforms one of `shares` shares of the filters into `task.kept`.
template <class FilterToPoints>
static void keep_filters(const Convolution& task, int64_t share, int64_t shares) {
  const FilterPieces pieces(task.filters);
  for (int64_t index = share; index < pieces.panels.parts * pieces.chunks; index += shares) {
    const int64_t panel = index / pieces.chunks, chunk = index % pieces.chunks;
    pieces.transform<FilterToPoints>(panel, chunk, pieces.kept(task.kept, panel, chunk));
  }
}

// Computes one of `shares` shares of the output channels, for the tiles [begin, end).
template <class PatchToPoints, class FilterToPoints, class PointsToTile>
static void convolve(const Convolution& task, int64_t begin, int64_t end, int64_t share, int64_t shares) {
  constexpr int kSide = PatchToPoints::kTo, kPoints = kSide * kSide;
  const FilterPieces pieces(task.filters);
  const EvenParts blocks(end - begin, task.block);
  const int64_t panels = pieces.panels.parts, chunks = pieces.chunks;
  const int64_t first_panel = panels * share / shares, last_panel = panels * (share + 1) / shares;
  if (first_panel == last_panel) return;
  // A narrow layer's operands are near already, and its products are too short to fetch beside.
  const int64_t fetched_bytes = task.filters.inputs * task.filters.outputs > 2000 ? sizeof(float) : 0;
  const int64_t patches_size = PointMatrices::size(kPoints, blocks.length(0), pieces.depth(0));
  const int64_t sums_size = PointMatrices::size(kPoints, blocks.length(0), pieces.width(0));
  const int64_t filters_size = task.kept ? 0 : pieces.size;
  float* room = static_cast<float*>(
      thread_room(Room::kOperands, (sums_size + filters_size + chunks * patches_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const auto patches_of = [&](int64_t chunk) {
      return PointMatrices(room + sums_size + filters_size + chunk * patches_size, tiles, pieces.depth(chunk));
    };
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      images_to_points<PatchToPoints>(task.images, chunk * kChunkInputs, pieces.depth(chunk), top, tiles,
                                      patches_of(chunk));
    const int64_t steps = (last_panel - first_panel) * chunks * kPoints * divide_up(tiles, 8);
    // The pixels of several panels would have left the cache before the last one writes them.
    const int64_t written = panels > 1 ? top : top + tiles;
    Images residual = task.output;
    residual.data = task.epilogue.residual;
    Prefetcher ahead[] = {pixels_of<PatchToPoints>(task.images, top + tiles, lesser(top + 2 * tiles, end), steps),
                          pixels_of<PointsToTile>(task.output, top, written, steps),
                          pixels_of<PointsToTile>(residual, top, written, steps)};
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      const int64_t width = pieces.width(panel);
      const PointMatrices sums(room, tiles, width);
      const Tiling<float> tiling(tiles, width);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t depth = pieces.depth(chunk);
        const PointMatrices patches = patches_of(chunk);
        const PointMatrices filters =
            task.kept ? pieces.kept(task.kept, panel, chunk) : PointMatrices(room + sums_size, depth, width);
        if (!task.kept) pieces.transform<FilterToPoints>(panel, chunk, filters);
        for (int point = 0; point < kPoints; ++point) {
          const PanelProduct<float> product = {
              {patches.at(point), patches.width, 1}, filters.at(filter_point(point, kSide)), sums.at(point),
              tiles, depth, width, width, chunk ? sums.at(point) : nullptr, width};
          const float* coming = filters.at(filter_point(point + 1, kSide));
          Prefetcher next_filters(coming, depth * width * fetched_bytes, tiling.rows.parts);
          Prefetcher next_patches(patches.at(point + 1), patches.stride * fetched_bytes, tiling.rows.parts);
          for (int64_t part = 0; part < tiling.rows.parts; ++part) {
            next_filters.step(), next_patches.step();
            for (Prefetcher& stream : ahead) stream.step();
            tiling.multiply(product, part);
          }
        }
      }
      points_to_images<PointsToTile>(task.output, task.epilogue, pieces.first(panel), pieces.count(panel), top,
                                     tiles, sums);
    }
  }
}

// Writes to `sums` [outputs, 9, inputs] the filters' gradient over the tiles [begin, end), for one
// of `shares` shares of the filters.
template <class PatchToPoints, class TileToPoints, class PointsToFilter>
static void sum_filter_gradients(const FilterGradient& task, int64_t begin, int64_t end, int64_t share,
                                 int64_t shares, float* sums) {
  constexpr int kSide = PatchToPoints::kTo, kPoints = kSide * kSide;
  const int64_t inputs = task.images.channels, outputs = task.grads.channels;
  const EvenParts blocks(end - begin, task.block), panels = panels_of(inputs);
  // The panels of the inputs are shared out, and if there are too few, the chunks of the outputs too.
  const int64_t chunks = divide_up(outputs, kChunkOutputs), tallest = lesser(kChunkOutputs, outputs);
  const int64_t across = lesser(shares, panels.parts), down = shares / across;
  const int64_t of_panels = share % across, of_chunks = share / across;
  const int64_t first_panel = panels.parts * of_panels / across, last_panel = panels.parts * (of_panels + 1) / across;
  const int64_t first_chunk = chunks * of_chunks / down, last_chunk = lesser(chunks, chunks * (of_chunks + 1) / down);
  if (first_chunk >= last_chunk) return;
  // The gradients' points are kept only if another panel will need them.
  const bool keeps = last_panel - first_panel > 1;
  const int64_t patches_size = PointMatrices::size(kPoints, blocks.length(0), panels.length(0) * kLanes);
  const int64_t products_size = PointMatrices::size(kFilterPoints, tallest, panels.length(0) * kLanes);
  const int64_t grads_size = PointMatrices::size(kPoints, blocks.length(0), tallest);
  float* room = static_cast<float*>(thread_room(
      Room::kOperands, (patches_size + products_size + (keeps ? chunks : 1) * grads_size) * sizeof(float)));
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const int64_t top = begin + blocks.begin(block), tiles = blocks.length(block);
    const int64_t steps = (last_panel - first_panel) * (last_chunk - first_chunk) * kPoints * divide_up(tallest, 8);
    const int64_t coming = lesser(top + 2 * tiles, end);
    Prefetcher ahead[] = {pixels_of<PatchToPoints>(task.images, top + tiles, coming, steps),
                          pixels_of<TileToPoints>(task.grads, top + tiles, coming, steps)};
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      const int64_t first = panels.begin(panel) * kLanes, width = panels.length(panel) * kLanes;
      const int64_t count = lesser(width, inputs - first);
      const PointMatrices patches(room, tiles, width);
      images_to_points<PatchToPoints>(task.images, first, count, top, tiles, patches);
      for (int64_t chunk = first_chunk; chunk < last_chunk; ++chunk) {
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
            const int64_t tap = 9 * height * point / kPoints;
            prefetch_rows(target + tap * inputs, inputs, 9 * height * (point + 1) / kPoints - tap, count);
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
