// Batch assembly: which stored image a sample is, and where its crop lies.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "dtypes.h"
#include "philox.h"

namespace clk {

struct ImageSource {
  const uint8_t* data;
  const int64_t* rows;  // null for all images, in order
  int64_t images;
  int64_t first;  // the place of its first sample in the batch
  int64_t image_stride, channel_stride, row_stride, column_stride;
};

// Output pixel (y, x) is stored pixel (y + down, x + across), with x mirrored first if flipped.
struct Crop {
  int32_t down, across;
  bool flipped;
};

struct Assembly {
  static constexpr int kMostSources = 8;

  ImageSource sources[kMostSources];
  int32_t count;
  int64_t begin, end;  // the samples of these sources
  int32_t channels, height, width, padding;
  bool flips, channels_last;
  const float *mean, *spread;  // either may be null
  const uint64_t* rng;         // null unless it pads or flips
  char* out;
  Dtype dtype;

  CLK_INLINE int32_t size() const { return channels * height * width; }

  CLK_INLINE const ImageSource& source_of(int64_t sample) const {
    int index = count - 1;
    while (sources[index].first > sample) --index;
    return sources[index];
  }

  // Null where the row is out of range.
  CLK_INLINE static const uint8_t* image_of(const ImageSource& source, int64_t sample) {
    const int64_t row = source.rows ? source.rows[sample - source.first] : sample - source.first;
    return 0 <= row && row < source.images ? source.data + row * source.image_stride : nullptr;
  }

  CLK_INLINE Crop crop_of(int64_t sample) const {
    if (!rng) return {0, 0, false};
    uint32_t x[4];
    philox<OneLane>({rng[0], rng[1], 0}, Purpose::kNoise, uint64_t(sample), 0, x);
    const uint64_t choices = 2 * uint64_t(padding) + 1;
    return {int32_t(x[0] * choices >> 32) - padding, int32_t(x[1] * choices >> 32) - padding,
            flips && x[2] >> 31};
  }
};

// Data, rows, images, samples taken, and the four strides.
using SourceArgument =
    std::tuple<uintptr_t, uintptr_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;

// Channels, height, width, padding; flips, channels_last; mean, spread, rng, out; the dtype's code.
using AssemblyArgument = std::tuple<int32_t, int32_t, int32_t, int32_t, bool, bool, uintptr_t,
                                    uintptr_t, uintptr_t, uintptr_t, uint8_t>;

// Host side. Returns the state of the crops' generator, for the caller to advance.
template <class Launch>
uint64_t* for_each_assembly(const std::vector<SourceArgument>& sources,
                            const AssemblyArgument& argument, Launch launch) {
  const auto [channels, height, width, padding, flips, last, mean, spread, rng, out, dtype] =
      argument;
  Assembly task = {{}, 0, 0, 0, channels, height, width, padding, flips, last,
                   reinterpret_cast<const float*>(mean), reinterpret_cast<const float*>(spread),
                   reinterpret_cast<const uint64_t*>(rng), reinterpret_cast<char*>(out),
                   Dtype(dtype)};
  const auto flush = [&] {
    if (task.count > 0 && task.size() > 0) launch(task);
    task.count = 0, task.begin = task.end;
  };
  for (const auto& [data, rows, images, taken, n, c, h, w] : sources) {
    if (taken == 0) continue;
    task.sources[task.count++] = {reinterpret_cast<const uint8_t*>(data),
                                  reinterpret_cast<const int64_t*>(rows), images, task.end, n, c, h, w};
    task.end += taken;
    if (task.count == Assembly::kMostSources) flush();
  }
  flush();
  return reinterpret_cast<uint64_t*>(rng);
}

}  // namespace clk
