// The reservoir on the device. One launch draws the random places, and a second settles those that
// collide, so that neither needs a barrier or an atomic.
#include "packet.cuh"

namespace clk {
namespace {

// Settling compares a row with all later ones of its launch. Longer batches go in order.
constexpr int64_t kRowsAtOnce = 256;

struct Columns {
  static constexpr int kMost = 8;
  struct {
    char* store;
    const char* values;
    int64_t bytes;
  } each[kMost];
  int count;
};

template <bool Draws>
__global__ void places_kernel(const Reservoir* reservoir, int64_t count, int64_t capacity,
                              int64_t* places) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  places[index] = Draws ? reservoir->partner(index, capacity) : reservoir->slot(index, capacity);
}

// A block copies one column of one row, unless a later row takes its slot.
__global__ void __launch_bounds__(kMostThreads)
    insert_kernel(const __grid_constant__ Columns columns, const int64_t* slots, int64_t begin,
                  int64_t end) {
  const int64_t row = begin + blockIdx.x / columns.count, slot = slots[row];
  if (slot < 0) return;
  bool overwritten = false;
  for (int64_t later = row + 1; later < end; ++later) overwritten |= slots[later] == slot;
  if (overwritten) return;
  const auto& column = columns.each[blockIdx.x % columns.count];
  char* to = column.store + slot * column.bytes;
  const char* from = column.values + row * column.bytes;
  const bool aligned = (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
  const int64_t quads = aligned ? column.bytes / 16 : 0;
  for (int64_t index = threadIdx.x; index < quads; index += blockDim.x)
    reinterpret_cast<Quad*>(to)[index] = reinterpret_cast<const Quad*>(from)[index];
  for (int64_t index = 16 * quads + threadIdx.x; index < column.bytes; index += blockDim.x)
    to[index] = from[index];
}

// Follows a place back through the earlier swaps, to the row that started there.
__global__ void unshuffle_kernel(const int64_t* partners, int64_t count, int64_t* rows) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  int64_t place = partners[index];
  for (int64_t step = place < 0 ? -1 : index - 1; step >= 0; --step)
    if (partners[step] == place) place = step;
  rows[index] = place;
}

template <class Kernel, class... Arguments>
void start_each(Kernel kernel, const Launch& launch, int64_t count, const Arguments&... arguments) {
  const int threads = threads_of(launch);
  if (count > 0) start(kernel, launch, int((count + threads - 1) / threads), threads, arguments...);
}

}  // namespace

void reservoir_update(const ColumnArguments& arguments, int64_t count, int64_t capacity,
                      uintptr_t state, uintptr_t workspace, const Launch& launch) {
  auto* slots = reinterpret_cast<int64_t*>(workspace);
  start_each(places_kernel<false>, launch, count, reinterpret_cast<const Reservoir*>(state), count,
             capacity, slots);
  for (size_t first = 0; first < arguments.size(); first += Columns::kMost) {
    Columns columns{};
    for (size_t next = first; next < lesser(first + Columns::kMost, arguments.size()); ++next) {
      const auto [store, values, bytes] = arguments[next];
      columns.each[columns.count++] = {reinterpret_cast<char*>(store),
                                       reinterpret_cast<const char*>(values), bytes};
    }
    for (int64_t begin = 0; begin < count; begin += kRowsAtOnce) {
      const int64_t end = lesser(begin + kRowsAtOnce, count);
      start(insert_kernel, launch, int(end - begin) * columns.count, threads_of(launch), columns,
            slots, begin, end);
    }
  }
  advance(reinterpret_cast<uint64_t*>(state) + 2, uint64_t(count), launch);
}

void reservoir_draw(uintptr_t rows, int64_t count, int64_t capacity, uintptr_t state,
                    uintptr_t workspace, const Launch& launch) {
  auto* partners = reinterpret_cast<int64_t*>(workspace);
  start_each(places_kernel<true>, launch, count, reinterpret_cast<const Reservoir*>(state), count,
             capacity, partners);
  start_each(unshuffle_kernel, launch, count, partners, count, reinterpret_cast<int64_t*>(rows));
  advance(reinterpret_cast<uint64_t*>(state) + 1, 1, launch);
}

}  // namespace clk
