// Host side: the ops over whole lists of tensors.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "threads.h"

namespace clk {

// Adds up what `work` returns for each chunk, in an order that the thread count does not change.
template <int Operands, class Sum = double, class Work>
Sum sum_over_chunks(const Lists& lists, int threads, Work work) {
  std::vector<size_t> first = {0};
  for (int64_t size : std::get<2>(lists)) first.push_back(first.back() + size / kChunkSize + 1);
  std::vector<Sum> partials(first.back());
  for_each_chunk<Operands>(lists, kChunkSize, threads, [&](auto& entry, const Chunk& chunk) {
    partials[first[entry.place] + chunk.begin / kChunkSize] = work(entry, chunk);
  });
  return std::accumulate(partials.begin(), partials.end(), Sum{});
}

// The norms of each parameter and of its gradient, the same for every thread count.
inline std::vector<std::array<float, 2>> ascent_norms(const Lists& lists, int threads) {
  std::vector<std::vector<std::array<double, 2>>> partial;
  for (int64_t size : std::get<2>(lists)) partial.emplace_back(size / kChunkSize + 1);
  for_each_chunk<kAscentOperands>(lists, kChunkSize, threads, [&](auto& entry, const Chunk& chunk) {
    for (int operand : {kParam, kGrad})
      partial[entry.place][chunk.begin / kChunkSize][operand] = active->sum_of_squares(
          entry.at(operand, chunk.begin), entry.dtype[operand], chunk.end - chunk.begin);
  });
  std::vector<std::array<float, 2>> norms;
  for (const auto& chunks : partial) {
    double param = 0, grad = 0;
    for (const auto& sums : chunks) param += sums[kParam], grad += sums[kGrad];
    norms.push_back({float(sqrt(param)), float(sqrt(grad))});
  }
  return norms;
}

inline void fisher_ascent(const Lists& lists, float lr, float damping, float temperature, uintptr_t rng,
                   bool normalize, int threads) {
  uint64_t* state = reinterpret_cast<uint64_t*>(rng);
  std::vector<std::array<float, 2>> norms;
  if (normalize) norms = ascent_norms(lists, threads);
  for_each_chunk<kAscentOperands>(lists, kChunkSize, threads, [&](auto& entry, const Chunk& chunk) {
    const AscentStep step =
        normalize ? normalized_step(lr, damping, temperature, norms[entry.place][kParam],
                                    norms[entry.place][kGrad])
                  : plain_step(lr, damping, temperature);
    active->ascend(entry, chunk, step, {state[0], state[1], entry.place});
  });
  ++state[1];
}

inline void accumulate_squares(const Lists& lists, int64_t rows, int threads) {
  constexpr int32_t kColumns = 4096;  // their totals stay in the first-level cache
  for_each_chunk<kSquaresOperands>(lists, kColumns, threads, [&](auto& entry, const Chunk& chunk) {
    active->accumulate_squares(entry, chunk, rows);
  });
}

inline double quadratic_penalty(const Lists& lists, float weight, bool adds, int threads) {
  return weight * sum_over_chunks<kPenaltyOperands>(lists, threads, [&](auto& entry, auto& chunk) {
           return active->penalize(entry, chunk, weight, adds);
         });
}

// A square of sums, row by row. Empty, it counts as zeros.
struct Gram {
  std::vector<double> sums;

  Gram operator+(Gram other) const {
    other.sums.resize(std::max(sums.size(), other.sums.size()));
    for (size_t index = 0; index < sums.size(); ++index) other.sums[index] += sums[index];
    return other;
  }
};

// One chunk's dot products of `Side` lists from `top` on with as many from `left` on.
template <int Side, class Kernel>
void gram_tile(Kernel kernel, const Lists& lists, uint32_t place, const Chunk& chunk, size_t top,
               size_t left, Gram& gram) {
  const size_t count = std::get<0>(lists).size();
  Entry<2 * Side> entry{};
  for (size_t operand = 0; operand < 2 * Side; ++operand) {
    const size_t list = (operand < Side ? top : left) + operand % Side;
    if (list >= count) continue;
    entry.data[operand] = reinterpret_cast<char*>(std::get<0>(lists)[list][place]);
    entry.dtype[operand] = Dtype(std::get<1>(lists)[list][place]);
  }
  const Dots<Side> dots = kernel(entry, chunk);
  for (size_t i = top; i < lesser(top + Side, count); ++i)
    for (size_t j = std::max(i, left); j < lesser(left + Side, count); ++j)
      gram.sums[i * count + j] = gram.sums[j * count + i] = dots.sum[i - top][j - left];
}

// All of a chunk's tiles are made in turn, while the cache still holds what they share.
inline std::vector<double> gram(const Lists& lists, int threads) {
  const size_t count = std::get<0>(lists).size();
  const Gram total = sum_over_chunks<1, Gram>(lists, threads, [&](auto& entry, const Chunk& chunk) {
    Gram own = {std::vector<double>(count * count)};
    for (size_t top = 0; top < count; top += kGramSide)
      for (size_t left = top; left < count; left += kGramSide) {
        if (top + 1 == count)
          gram_tile<1>(active->dot, lists, entry.place, chunk, top, left, own);
        else
          gram_tile<kGramSide>(active->gram[top == left], lists, entry.place, chunk, top, left, own);
      }
    return own;
  });
  return (total + Gram{std::vector<double>(count * count)}).sums;
}

inline double dot(const Lists& lists, int threads) {
  return sum_over_chunks<2, Dots<1>>(lists, threads, active->dot).sum[0][0];
}

inline void multi_add(const Lists& lists, float alpha, int threads) {
  for_each_chunk<kAddOperands>(lists, kChunkSize, threads,
                               [&](auto& entry, auto& chunk) { active->add(entry, chunk, alpha); });
}

}  // namespace clk
