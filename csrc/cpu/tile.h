// The register tile, which does the arithmetic of every matrix product and convolution.
#pragma once

#include "rows.h"

namespace clk::CLK_ISA {

// A tile has as many sums as the registers hold, beside one row of the right operand and one
// broadcast value of the left.
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int tile_rows(int vectors) { return vectors < kTileVectors ? 8 : 6; }

// out = scale × left × right, plus `addend`. The right operand is a panel: its rows are at most
// kTileVectors vectors wide, and are padded to whole vectors.
template <class T>
struct PanelProduct {
  Strided<const T> left;
  const T* panel;
  T* out;
  int64_t rows, depth, columns, out_stride;
  const T* addend = nullptr;  // may be `out` itself, or with a stride of 0 a bias
  int64_t addend_stride = 0;
  T scale = 1;
};

template <class T, int Rows, int Vectors>
static void product_tile(const PanelProduct<T>& task, int64_t top) {
  using Vector = VectorOf<T>;
  constexpr int kWidth = kLanesOf<T>;
  const int64_t by_row = task.left.row_stride, by_depth = task.left.column_stride;
  const T *left = task.left.data + top * by_row, *right = task.panel;
  const T* const end = right + task.depth * Vectors * kWidth;
  Vector sums[Rows][Vectors] = {};
#pragma GCC unroll 2
  do {
    Vector row[Vectors];
    CLK_UNROLL
    for (int v = 0; v < Vectors; ++v) row[v] = load<Vector>(right + v * kWidth);
    CLK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CLK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += left[r * by_row] * row[v];
    }
    left += by_depth, right += Vectors * kWidth;
  } while (right != end);

  const int64_t out_stride = task.out_stride, addend_stride = task.addend_stride;
  const int64_t last = task.columns - (Vectors - 1) * kWidth;
  const T scale = task.scale, *addend = task.addend;
  T* out = task.out + top * out_stride;
  const auto finish = [&](auto value) CLK_LAMBDA {
    CLK_UNROLL
    for (int r = 0; r < Rows; ++r, out += out_stride) {
      CLK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (v + 1 < Vectors || last == kWidth) store(out + v * kWidth, value(r, v, kWidth));
        else store(out + v * kWidth, value(r, v, last), last);
      }
    }
  };
  if (addend)
    finish([&](int r, int v, int64_t count) CLK_LAMBDA {
      const T* from = addend + (top + r) * addend_stride + v * kWidth;
      return scale * sums[r][v] + (count == kWidth ? load<Vector>(from) : load_first(from, count));
    });
  else if (scale != 1)
    finish([&](int r, int v, int64_t) CLK_LAMBDA { return scale * sums[r][v]; });
  else
    finish([&](int r, int v, int64_t) CLK_LAMBDA { return sums[r][v]; });
}

template <class T>
using TileKernel = void (*)(const PanelProduct<T>&, int64_t top);

// The tile of height h and v vectors has the index 8·(v − 1) + h − 1.
template <class T, int... Index>
CLK_INLINE TileKernel<T> tile_kernel(int64_t index, std::integer_sequence<int, Index...>) {
  constexpr auto height = [](int at) { return at % 8 < tile_rows(at / 8 + 1) ? at % 8 + 1 : 1; };
  static constexpr TileKernel<T> kernels[] = {product_tile<T, height(Index), Index / 8 + 1>...};
  return kernels[index];
}

// Cuts `count` into the fewest parts of at most `most`, whose sizes differ by at most one.
struct EvenParts {
  int64_t parts, size, larger;

  CLK_INLINE EvenParts(int64_t count, int64_t most)
      : parts(divide_up(count, most)), size(count / parts), larger(count % parts) {}

  CLK_INLINE int64_t begin(int64_t part) const { return part * size + lesser(part, larger); }
  CLK_INLINE int64_t length(int64_t part) const { return size + (part < larger); }
};

// The tiles that cover some rows of a panel. Products of one shape share this.
template <class T>
struct Tiling {
  EvenParts rows;
  TileKernel<T> kernels[2];  // for the shorter parts, and for the longer

  CLK_INLINE Tiling(int64_t count, int64_t columns)
      : rows(count, tile_rows(int(divide_up(columns, kLanesOf<T>)))) {
    const int64_t index = 8 * (divide_up(columns, kLanesOf<T>) - 1) + rows.size - 1;
    constexpr std::make_integer_sequence<int, 8 * kTileVectors> all;
    kernels[0] = tile_kernel<T>(index, all), kernels[1] = tile_kernel<T>(index + (rows.larger > 0), all);
  }

  CLK_INLINE void multiply(const PanelProduct<T>& task, int64_t part) const {
    kernels[part < rows.larger](task, rows.begin(part));
  }
};

// Brings a range of memory into the second-level cache, a share beside each of so many tiles. The
// processor's own prefetcher would start only when the arithmetic is already waiting.
struct Prefetcher {
  const char *next = nullptr, *end = nullptr;
  int64_t share = 0;

  CLK_INLINE Prefetcher() {}
  CLK_INLINE Prefetcher(const void* begin, int64_t bytes, int64_t steps)
      : next(static_cast<const char*>(begin)), end(next + bytes), share(64 * divide_up(bytes, 64 * steps)) {}

  CLK_INLINE void step() {
    for (const char* stop = next + lesser<int64_t>(share, end - next); next < stop; next += 64)
      __builtin_prefetch(next, 0, 2);
  }
};

}  // namespace clk::CLK_ISA
