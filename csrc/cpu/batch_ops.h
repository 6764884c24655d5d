// Host side: assembling a batch, and the reservoir that its replayed part comes from.
#pragma once

#include <unordered_map>
#include <utility>

#include "../common/reservoir.h"
#include "threads.h"

namespace clk {

inline void assemble_batch(const std::vector<SourceArgument>& sources,
                           const AssemblyArgument& argument, int threads) {
  uint64_t* rng = for_each_assembly(sources, argument, [&](const Assembly& task) {
    const int64_t samples = task.end - task.begin, size = task.size();
    const int64_t worthwhile = lesser(samples, 1 + samples * size / (4 * kChunkSize));
    const int parts = int(lesser<int64_t>(threads, worthwhile));
    // Allocated here, where running out of memory can still be an exception.
    const int64_t floats = 2 * kMostLanes * int64_t(task.channels);
    std::vector<uint8_t> bytes(size_t(parts * 2 * size));
    std::vector<float> statistics(size_t(parts * floats));
#pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int part = 0; part < parts; ++part)
      active->assemble(task, task.begin + samples * part / parts,
                       task.begin + samples * (part + 1) / parts, &bytes[part * 2 * size],
                       &statistics[part * floats]);
  });
  if (rng) ++rng[1];
}

inline void reservoir_update(const ColumnArguments& columns, int64_t count, int64_t capacity,
                             uintptr_t state) {
  Reservoir& reservoir = *reinterpret_cast<Reservoir*>(state);
  for (int64_t index = 0; index < count; ++index) {
    const int64_t slot = reservoir.slot(index, capacity);
    for (const auto& [store, values, bytes] : columns)
      if (slot >= 0 && bytes > 0)
        memcpy(reinterpret_cast<char*>(store) + slot * bytes,
               reinterpret_cast<const char*>(values) + index * bytes, size_t(bytes));
  }
  reservoir.seen += count;
}

// A Fisher-Yates shuffle that stores only what it has moved, so its time ignores the capacity.
inline void reservoir_draw(uintptr_t rows, int64_t count, int64_t capacity, uintptr_t state) {
  Reservoir& reservoir = *reinterpret_cast<Reservoir*>(state);
  std::unordered_map<int64_t, int64_t> moved(size_t(2 * count));
  for (int64_t index = 0; index < count; ++index) {
    const auto own = moved.find(index);
    const int64_t leaving = own == moved.end() ? index : own->second;
    const int64_t partner = reservoir.partner(index, capacity);
    reinterpret_cast<int64_t*>(rows)[index] =
        std::exchange(moved.try_emplace(partner, partner).first->second, leaving);
  }
  ++reservoir.offset;
}

}  // namespace clk
