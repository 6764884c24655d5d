// Starting a kernel: on the GPU, or thread by thread on the host where nvcc is not the compiler.
#pragma once

#include "kernels.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#else
#include "emulation.h"
#endif

namespace clk {

constexpr int kMostThreads = 512;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

template <class Kernel, class... Arguments>
void start(Kernel kernel, const Launch& launch, int blocks, int threads,
           const Arguments&... arguments) {
  const DeviceGuard guard(std::get<0>(launch));
#ifdef __CUDACC__
  kernel<<<blocks, threads, 0, reinterpret_cast<cudaStream_t>(std::get<1>(launch))>>>(arguments...);
  check(cudaGetLastError());
#else
  emulate(kernel, blocks, threads, arguments...);
#endif
}

// One block a chunk, and one launch for each table's worth of tensors.
template <int Operands, class Kernel, class... Arguments>
void start_on_lists(Kernel kernel, const Launch& launch, const Lists& lists,
                    const Arguments&... arguments) {
  const int threads = std::get<2>(launch);
  if (threads < 1 || threads > kMostThreads)
    throw std::invalid_argument("a block takes 1 to 512 threads");
  for_each_table<Operands>(lists, std::get<3>(launch), [&](const Table<Operands>& table) {
    start(kernel, launch, table.chunks(), threads, table, arguments...);
  });
}

}  // namespace clk
