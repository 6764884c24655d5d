// The CPU kernels of one instruction set. Each works on one chunk; module.cpp adds the threads.
#pragma once

#include "../common/ascent.h"
#include "../common/squares.h"

namespace clk {

struct CpuKernels {
  void (*ascend)(const Entry<kAscentOperands>&, const Chunk&, const AscentStep&,
                 const RandomStream&);
  double (*sum_of_squares)(const char* data, Dtype, int64_t count);
  void (*accumulate_squares)(const Entry<kSquaresOperands>&, const Chunk&, int64_t rows);
};

// kernels.cpp is compiled once for each.
namespace portable {
extern const CpuKernels kernels;
}
namespace avx2 {
extern const CpuKernels kernels;
}
namespace avx512 {
extern const CpuKernels kernels;
}

}  // namespace clk
