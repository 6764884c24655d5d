// clkernels._cpu: picks an instruction set and spreads chunks over threads. Callers check the input.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "../common/lists.h"
#include "kernels.h"

namespace clk {
namespace {

// What this processor can run, the fastest first.
std::vector<std::pair<std::string, const CpuKernels*>> supported() {
  std::vector<std::pair<std::string, const CpuKernels*>> sets;
#ifdef CLK_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    sets.emplace_back("avx512", &avx512::kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.emplace_back("avx2", &avx2::kernels);
#endif
  sets.emplace_back("portable", &portable::kernels);
  return sets;
}

const CpuKernels* active = supported().front().second;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported()) names.push_back(set.first);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto& set : supported())
    if (set.first == name) return void(active = set.second);
  throw std::invalid_argument("this processor cannot run " + name);
}

// Long enough for the prefetcher to pay off, short enough to share a small model among threads.
constexpr int32_t kChunkSize = 32768;

template <int Operands, class Work>
void for_each_chunk(const Lists& lists, int32_t chunk_size, [[maybe_unused]] int threads, Work work) {
  for_each_table<Operands>(lists, chunk_size, [&](const Table<Operands>& table) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (table.chunks() > 1)
    for (int32_t index = 0; index < table.chunks(); ++index) {
      const Chunk chunk = table.chunk(index);
      work(table.entries[chunk.entry], chunk);
    }
  });
}

// The norms of each parameter and of its gradient, the same for every thread count.
std::vector<std::array<float, 2>> ascent_norms(const Lists& lists, int threads) {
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

void fisher_ascent(const Lists& lists, float lr, float damping, float temperature, uintptr_t rng,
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

void accumulate_squares(const Lists& lists, int64_t rows, int threads) {
  constexpr int32_t kColumns = 4096;  // their totals stay in the first-level cache
  for_each_chunk<kSquaresOperands>(lists, kColumns, threads, [&](auto& entry, const Chunk& chunk) {
    active->accumulate_squares(entry, chunk, rows);
  });
}

}  // namespace
}  // namespace clk

PYBIND11_MODULE(_cpu, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("fisher_ascent", clk::fisher_ascent, without_gil);
  module.def("accumulate_squares", clk::accumulate_squares, without_gil);
  module.def("instruction_sets", clk::instruction_sets);
  module.def("use_instruction_set", clk::use_instruction_set);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
