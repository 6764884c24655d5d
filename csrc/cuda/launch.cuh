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

// Read on the device where it lives there, so that a graph replay sees its newest value.
struct Scalar {
  const float* address;
  float value;

  Scalar(ScalarArgument argument)
      : address(reinterpret_cast<const float*>(argument.first)), value(argument.second) {}
  __device__ float get() const { return address ? *address : value; }
};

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

template <class Counter>
__global__ void advance_kernel(Counter* counter, Counter step) {
  *counter += step;
}

// A launch of its own, because every block of the one before reads the counter.
inline void advance(uint64_t* counter, uint64_t step, const Launch& launch) {
  start(advance_kernel<uint64_t>, launch, 1, 1, counter, step);
}

inline int threads_of(const Launch& launch) {
  const int threads = std::get<2>(launch);
  if (threads < 1 || threads > kMostThreads)
    throw std::invalid_argument("a block takes 1 to 512 threads");
  return threads;
}

// One block a chunk, and one launch for each table's worth of tensors.
template <int Operands, class Kernel, class... Arguments>
void start_on_lists(Kernel kernel, const Launch& launch, const Lists& lists,
                    const Arguments&... arguments) {
  for_each_table<Operands>(lists, std::get<3>(launch), [&](const Table<Operands>& table) {
    start(kernel, launch, table.chunks(), threads_of(launch), table, arguments...);
  });
}

// The same for a kernel whose every thread writes one partial sum.
template <int Operands, class Kernel, class Sum, class... Arguments>
void start_summing(Kernel kernel, const Launch& launch, const Lists& lists, Sum* partials,
                   const Arguments&... arguments) {
  for_each_table<Operands>(lists, std::get<3>(launch), [&](const Table<Operands>& table) {
    start(kernel, launch, table.chunks(), threads_of(launch), table, partials, arguments...);
    partials += int64_t(table.chunks()) * threads_of(launch);
  });
}

}  // namespace clk
