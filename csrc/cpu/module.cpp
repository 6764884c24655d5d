// clkernels._cpu: picks an instruction set and spreads chunks over threads. Callers check the input.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <numeric>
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

// A matrix as Python passes it: address, dtype code, row stride.
using MatrixArgument = std::tuple<uintptr_t, uint8_t, int64_t>;

Matrix matrix(const MatrixArgument& argument) {
  const auto [address, dtype, row_stride] = argument;
  return {reinterpret_cast<const char*>(address), Dtype(dtype), row_stride};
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

// Writes each sample's loss to `losses`, or with `reduces`, their sum times `scale`.
void etf_loss(MatrixArgument features, MatrixArgument vertices, MatrixArgument teacher,
              uintptr_t labels, int64_t rows, int64_t width, float align, float distill,
              double scale, bool reduces, uintptr_t losses, uintptr_t gradient, int threads) {
  float* out = reinterpret_cast<float*>(losses);
  std::vector<float> each(reduces ? rows : 0);
  const EtfLoss task = {matrix(features), matrix(vertices), matrix(teacher),
                        reinterpret_cast<const int64_t*>(labels), width, align, distill, float(scale),
                        reduces ? each.data() : out, reinterpret_cast<float*>(gradient)};
  for_each_row(active->etf_loss, task, rows, width, threads);
  if (reduces) *out = float(scale * std::accumulate(each.begin(), each.end(), 0.0));
}

void best_allowed(uintptr_t scores, int64_t rows, int64_t classes, uintptr_t mask,
                  int64_t mask_stride, uintptr_t winners, int threads) {
  const BestAllowed task = {reinterpret_cast<const float*>(scores), classes,
                            reinterpret_cast<const uint8_t*>(mask), mask_stride,
                            reinterpret_cast<int64_t*>(winners)};
  for_each_row(active->best_allowed, task, rows, classes, threads);
}

template <RowKernel<RowUpdate> CpuKernels::*Kernel>
void update_rows(MatrixArgument features, int64_t rows, int64_t width, uintptr_t values,
                 int64_t columns, int threads) {
  const RowUpdate task = {matrix(features), width, reinterpret_cast<float*>(values), columns};
  for_each_row(active->*Kernel, task, rows, width + columns, threads);
}

}  // namespace
}  // namespace clk

PYBIND11_MODULE(_cpu, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("fisher_ascent", clk::fisher_ascent, without_gil);
  module.def("accumulate_squares", clk::accumulate_squares, without_gil);
  module.def("etf_loss", clk::etf_loss, without_gil);
  module.def("best_allowed", clk::best_allowed, without_gil);
  module.def("divide_by_norm", clk::update_rows<&clk::CpuKernels::divide_by_norm>, without_gil);
  module.def("normalize_backward", clk::update_rows<&clk::CpuKernels::normalize_backward>,
             without_gil);
  module.def("instruction_sets", clk::instruction_sets);
  module.def("use_instruction_set", clk::use_instruction_set);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
