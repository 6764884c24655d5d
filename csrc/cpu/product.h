// One thread's matrix product. A block of the right operand is laid out as panels that stay in the
// second-level cache, and all rows of the left operand pass it.
#pragma once

#include "tile.h"

namespace clk::CLK_ISA {

// The depth of a block. Its sums are added to those of the earlier blocks, so this alone decides
// how a result is rounded: the other rows, the columns and the threads do not.
constexpr int64_t kBlockDepth = 768;
constexpr int64_t kBlockBytes = kLanes == 16 ? 600'000 : 300'000;
// The rows of a transposed left operand that are laid out at a time. They are whole tiles.
constexpr int64_t kBandRows = 48;

// Writes the transpose of `from`, which has `rows` dense rows of `columns`, in squares. Rows of
// `to` are padded with zeros to whole vectors if `Pads`.
template <bool Pads, class T>
static void transpose_rows(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
                           int64_t to_stride) {
  constexpr int kSide = kLanesOf<T>;
  for_each_vector<T>(rows, [&](int64_t top, auto... height) CLK_LAMBDA {
    for_each_vector<T>(columns, [&](int64_t left, auto... width) CLK_LAMBDA {
      VectorOf<T> square[kSide];
      const T* source = from + top * from_stride + left;
      CLK_UNROLL
      for (int row = 0; row < kSide; ++row, source += from_stride) {
        square[row] = ((row < height) && ...) ? load_vector(source, width...) : VectorOf<T>{};
        __builtin_prefetch(source + 4 * kSide);
      }
      transpose(square);
      T* target = to + left * to_stride + top;
      CLK_UNROLL
      for (int row = 0; row < kSide; ++row, target += to_stride) {
        if (!((row < width) && ...)) break;
        if constexpr (Pads) store(target, square[row]);
        else store(target, square[row], height...);
      }
    });
  });
}

// Lays out `depth` rows as panels [depth, width], which `widths` gives in vectors.
template <class T>
static void pack_panels(Strided<const T> from, int64_t depth, int64_t columns, const EvenParts& widths,
                        T* panels) {
  constexpr int kWidth = kLanesOf<T>;
  // Dense rows are read a few at a time across all panels, so that each is one stream.
  const int64_t band = from.column_stride == 1 ? 8 : depth;
  for (int64_t top = 0; top < depth; top += band)
    for (int64_t part = 0; part < widths.parts; ++part) {
      const int64_t first = widths.begin(part) * kWidth, stride = widths.length(part) * kWidth;
      const int64_t count = lesser(stride, columns - first);
      T* panel = panels + first * depth;
      if (from.column_stride != 1) {
        transpose_rows<true>(from.at(0, first), from.column_stride, count, depth, panel, stride);
        continue;
      }
      for (int64_t row = top; row < lesser(top + band, depth); ++row)
        for_each_vector<T>(count, [&](int64_t column, auto... rest) CLK_LAMBDA {
          const T* source = from.at(row, first) + column;
          __builtin_prefetch(source + band * from.row_stride, 0, 2);
          store(panel + row * stride + column, load_vector(source, rest...));
        });
    }
}

template <class T>
CLK_INLINE void prefetch_rows(const T* first, int64_t stride, int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t index = 0; index < count; index += 64 / sizeof(T))
      __builtin_prefetch(first + row * stride + index, 0, 2);
}

// The task's right operand is one block, whose panels have been laid out.
template <class T>
static void multiply_block(const Product<T>& task, const EvenParts& widths, const T* panels, T* band) {
  constexpr int kWidth = kLanesOf<T>;
  const bool is_transposed = task.left.column_stride != 1;
  // Each panel passes a few rows while they are in the first-level cache.
  const int64_t height = is_transposed ? kBandRows : kBandRows / 2;
  for (int64_t top = 0; top < task.rows; top += height) {
    const int64_t rows = lesser(height, task.rows - top), coming = lesser(height, task.rows - top - rows);
    Strided<const T> left = {task.left.at(top, 0), task.left.row_stride, task.left.column_stride};
    if (is_transposed) {
      pack_panels(left.transposed(), task.depth, rows, EvenParts(divide_up(rows, kWidth), kBandRows), band);
      left = {band, 1, round_up(rows, kWidth)};
    }
    // The next rows are fetched meanwhile, as runs of consecutive elements.
    const int64_t runs = is_transposed ? task.depth : coming, run = is_transposed ? coming : task.depth;
    const int64_t run_stride = is_transposed ? task.left.column_stride : task.left.row_stride;
    const int64_t share = divide_up(runs, widths.parts * divide_up(rows, 8));
    int64_t fetched = 0;
    for (int64_t part = 0; part < widths.parts; ++part) {
      const int64_t first = widths.begin(part) * kWidth;
      const int64_t columns = lesser(widths.length(part) * kWidth, task.columns - first);
      const PanelProduct<T> product = {
          left, panels + first * task.depth, task.out + top * task.out_stride + first,
          rows, task.depth, columns, task.out_stride,
          task.addend ? task.addend + top * task.addend_stride + first : nullptr,
          task.addend_stride, task.scale};
      const Tiling<T> tiling(rows, columns);
      for (int64_t tile = 0; tile < tiling.rows.parts; ++tile) {
        const int64_t count = lesser(share, runs - fetched);
        prefetch_rows(task.left.at(top + rows, 0) + fetched * run_stride, run_stride, count, run);
        fetched += count;
        prefetch_rows(product.out + tiling.rows.begin(tile) * task.out_stride, task.out_stride,
                      tiling.rows.length(tile), columns);
        tiling.multiply(product, tile);
      }
    }
  }
}

template <class T>
static void multiply(const Product<T>& task) {
  constexpr int kWidth = kLanesOf<T>;
  const EvenParts depths(task.depth, kBlockDepth * sizeof(float) / sizeof(T));
  const int64_t deepest = depths.length(0), panel_bytes = deepest * kTileVectors * sizeof(Float);
  const EvenParts blocks(divide_up(task.columns, kWidth * kTileVectors), kBlockBytes / panel_bytes);
  const int64_t block_size = blocks.length(0) * kTileVectors * kWidth * deepest;
  T* panels = static_cast<T*>(thread_room(Room::kOperands, (block_size + kBandRows * deepest) * sizeof(T)));
  for (int64_t block = 0; block < blocks.parts; ++block)
    for (int64_t part = 0; part < depths.parts; ++part) {
      const int64_t first = blocks.begin(block) * kTileVectors * kWidth;
      const int64_t columns = lesser(blocks.length(block) * kTileVectors * kWidth, task.columns - first);
      Product<T> own = task.part(0, task.rows, first, columns);
      own.depth = depths.length(part);
      own.left.data = own.left.at(0, depths.begin(part));
      own.right.data = own.right.at(depths.begin(part), 0);
      if (part) own.addend = own.out, own.addend_stride = own.out_stride;
      const EvenParts widths(divide_up(columns, kWidth), kTileVectors);
      pack_panels(own.right, own.depth, columns, widths, panels);
      multiply_block(own, widths, panels, panels + block_size);
    }
}

}  // namespace clk::CLK_ISA
