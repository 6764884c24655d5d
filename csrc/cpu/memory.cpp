// Avoiding page faults, which can cost as much as a kernel does: each thread keeps the memory for
// the operands that it lays out, and large results get huge pages.
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace clk {

constexpr int64_t kHugePage = 2 << 20;

static void use_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  const int64_t begin = round_up(int64_t(data), kHugePage), end = (int64_t(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), size_t(end - begin), MADV_HUGEPAGE);
#endif
}

void expect_result(uintptr_t address, int64_t bytes) {
  if (bytes >= 2 * kHugePage) use_huge_pages(reinterpret_cast<void*>(address), bytes);
}

void* thread_room(Room which, int64_t bytes) {
  struct Kept {
    std::unique_ptr<void, decltype(&std::free)> data{nullptr, std::free};
    int64_t bytes = 0;
  };
  thread_local Kept rooms[int(Room::kCount)];
  Kept& room = rooms[int(which)];
  if (room.bytes < bytes) {
    // Within a huge page, a block that is as large as the cache has no conflicts in it.
    const int64_t size = round_up(bytes, kHugePage);
    room = {};
    room.data.reset(std::aligned_alloc(kHugePage, size));
    if (!room.data) throw std::bad_alloc();
    room.bytes = size;
    use_huge_pages(room.data.get(), size);
  }
  return room.data.get();
}

}  // namespace clk
