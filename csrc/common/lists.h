// Host side: from the lists that Python passes to the tables that kernels take.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "table.h"

namespace clk {

// Addresses and dtype codes by operand, then the sizes. An operand with no addresses is absent.
using Lists = std::tuple<std::vector<std::vector<uintptr_t>>, std::vector<std::vector<uint8_t>>,
                         std::vector<int64_t>>;

inline bool all_float32(const Lists& lists) {
  for (const auto& codes : std::get<1>(lists))
    for (uint8_t code : codes)
      if (Dtype(code) != Dtype::kFloat32) return false;
  return true;
}

template <int Operands, class Launch>
void for_each_table(const Lists& lists, int32_t chunk_size, Launch launch) {
  if (chunk_size <= 0 || chunk_size % kChunkQuantum != 0)
    throw std::invalid_argument("chunk_size must be a positive multiple of 64");
  const auto& [addresses, dtypes, sizes] = lists;
  Table<Operands> table{};
  table.chunk_size = chunk_size;
  for (size_t place = 0; place < sizes.size(); ++place) {
    if (sizes[place] == 0) continue;
    Entry<Operands> entry{};
    entry.size = sizes[place];
    entry.place = uint32_t(place);
    for (int operand = 0; operand < Operands; ++operand) {
      if (addresses.at(operand).empty()) continue;
      entry.data[operand] = reinterpret_cast<char*>(addresses[operand].at(place));
      entry.dtype[operand] = Dtype(dtypes.at(operand).at(place));
    }
    const int64_t end = table.chunks() + (entry.size + chunk_size - 1) / chunk_size;
    if (end > INT32_MAX) throw std::length_error("too many chunks for one launch");
    table.entries[table.count++] = entry;
    table.first_chunk[table.count] = int32_t(end);
    if (table.count == table.kCapacity) {
      launch(table);
      table.count = 0;
    }
  }
  if (table.count > 0) launch(table);
}

}  // namespace clk
