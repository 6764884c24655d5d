// Host side: the choice of an instruction set, and spreading a kernel's work over threads.
#pragma once

#include <string>

#include "../common/lists.h"
#include "kernels.h"

namespace clk {

// What this processor can run, the fastest first.
inline std::vector<std::pair<std::string, const CpuKernels*>> supported() {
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

inline const CpuKernels* active = supported().front().second;

inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported()) names.push_back(set.first);
  return names;
}

inline void use_instruction_set(const std::string& name) {
  for (const auto& set : supported())
    if (set.first == name) return void(active = set.second);
  throw std::invalid_argument("this processor cannot run " + name);
}

// MKL, which torch multiplies with, does not use AVX-512 on AMD's processors. On all others it is at
// the peak already.
inline bool outruns_blas() {
#ifdef CLK_X86
  return supported().front().first == "avx512" && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Long enough for the prefetcher to pay off, short enough to share a small model among threads.
constexpr int32_t kChunkSize = 32768;

template <int Operands, class Work>
void for_each_chunk(const Lists& lists, int32_t chunk_size, [[maybe_unused]] int threads, Work work) {
  for_each_table<Operands>(lists, chunk_size, [&](const Table<Operands>& table) {
    // A thread takes neighbouring chunks, which it reads as one stream. Chunks differ in size, so
    // there are several such runs for each thread to even out.
    [[maybe_unused]] const int32_t run = int32_t(table.chunks() / (8 * int64_t(threads)) + 1);
#pragma omp parallel for schedule(dynamic, run) num_threads(threads) if (table.chunks() > 1)
    for (int32_t index = 0; index < table.chunks(); ++index) {
      const Chunk chunk = table.chunk(index);
      work(table.entries[chunk.entry], chunk);
    }
  });
}

template <class Task>
void for_each_row(RowKernel<Task> kernel, const Task& task, int64_t rows, int64_t width,
                  [[maybe_unused]] int threads) {
  const int64_t height = kChunkSize / (width + 1) + 1;
  // Waking the other threads costs more than they save on a training batch.
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 2 * height)
  for (int64_t begin = 0; begin < rows; begin += height)
    kernel(task, begin, lesser(begin + height, rows));
}

}  // namespace clk
