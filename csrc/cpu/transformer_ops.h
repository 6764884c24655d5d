// Host side: attention and GELU, which are what is left of a transformer beside its linear layers.
#pragma once

#include <array>

#include "row_ops.h"

namespace clk {

// `Heads` as Python passes them: the address and the three strides.
using HeadsArgument = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;

// `tensors` are the members of `Attention` in their order. `sizes` are the samples, the heads, the
// queries, the keys and the width.
inline void attention(const std::vector<HeadsArgument>& tensors, std::array<int64_t, 5> sizes, float scale,
                      [[maybe_unused]] int threads) {
  const auto heads = [&](size_t index) {
    if (index >= tensors.size()) return Heads{};
    const auto [address, by_sample, by_head, by_token] = tensors[index];
    return Heads{at(address), by_sample, by_head, by_token};
  };
  const Attention task = {heads(0), heads(1), heads(2), heads(3), heads(4), heads(5), heads(6),
                          sizes[2], sizes[3], sizes[4], scale};
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t index = 0; index < sizes[0] * sizes[1]; ++index)
    active->attend(task, index / sizes[1], index % sizes[1]);
}

inline void gelu(uintptr_t out, uintptr_t inputs, uintptr_t grads, int64_t count, int threads) {
  expect_result(out, count * 4);
  for_each_row(active->gelu, {at(inputs), at(grads), at(out)}, count, 0, threads);
}

}  // namespace clk
