// Whether the driver is new enough, and the build holds code for the device.
#include "launch.cuh"

namespace clk {

static __global__ void probe_kernel() {}

std::string unusable_because(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe_kernel));
    return "";
  } catch (const std::runtime_error& error) {
    cudaGetLastError();  // clears it
    return error.what();
  }
}

}  // namespace clk
