// Reservoir sampling from a counter-based generator, so that every sample decides for itself.
#pragma once

#include <tuple>
#include <vector>

#include "philox.h"

namespace clk {

// Each column's store, its new values, and the bytes of a row.
using ColumnArguments = std::vector<std::tuple<uintptr_t, uintptr_t, int64_t>>;

struct Reservoir {
  uint64_t seed, offset;
  int64_t seen;

  // Uniform in 0..count-1. With 63 bits the remainder's bias cannot be measured.
  CLK_INLINE static int64_t below(int64_t count, const RandomStream& stream, int64_t group) {
    uint32_t x[4];
    philox<OneLane>(stream, Purpose::kNoise, uint64_t(group), 0, x);
    return int64_t((uint64_t(x[0]) << 31 | x[1] >> 1) % uint64_t(count));
  }

  // Where the index-th new sample goes, or -1.
  CLK_INLINE int64_t slot(int64_t index, int64_t capacity) const {
    const int64_t number = seen + index;
    if (number < 0) return -1;
    const int64_t slot = number < capacity ? number : below(number + 1, {seed, 0, 1}, number);
    return slot < capacity ? slot : -1;
  }

  // What step `index` of a Fisher-Yates shuffle swaps its place with, or -1 past the last row.
  CLK_INLINE int64_t partner(int64_t index, int64_t capacity) const {
    const int64_t held = lesser(seen, capacity);
    return index < held ? index + below(held - index, {seed, offset, 2}, index) : -1;
  }
};

}  // namespace clk
