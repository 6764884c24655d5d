// The memory that a thread keeps for the operands which its kernels lay out. New pages would cost
// more than a small product does.
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace clk {

void* thread_room(Room which, int64_t bytes) {
  struct Kept {
    std::unique_ptr<void, decltype(&std::free)> data{nullptr, std::free};
    int64_t bytes = 0;
  };
  thread_local Kept rooms[int(Room::kCount)];
  Kept& room = rooms[int(which)];
  if (room.bytes < bytes) {
    // Within a huge page, a block that is as large as the cache has no conflicts in it.
    constexpr int64_t kHugePage = 2 << 20;
    const int64_t size = round_up(bytes, kHugePage);
    room = {};
    room.data.reset(std::aligned_alloc(kHugePage, size));
    if (!room.data) throw std::bad_alloc();
    room.bytes = size;
#ifdef __linux__
    madvise(room.data.get(), size, MADV_HUGEPAGE);
#endif
  }
  return room.data.get();
}

}  // namespace clk
