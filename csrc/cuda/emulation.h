// Just enough of CUDA to run the kernels on the host, where sanitizers can watch them.
// Threads run one after another, which is right only for kernels without barriers or shuffles.
#pragma once

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)

inline thread_local struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

enum cudaError_t { cudaSuccess };
struct cudaFuncAttributes {};
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
void emulate(Kernel kernel, unsigned blocks, unsigned threads, const Arguments&... arguments) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(arguments...);
}
