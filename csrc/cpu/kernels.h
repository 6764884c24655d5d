// The CPU kernels of one instruction set. Each works on one chunk; module.cpp adds the threads.
#pragma once

#include "../common/ascent.h"
#include "../common/squares.h"

namespace clk {

// Each row's elements are consecutive.
struct Matrix {
  const char* data;
  Dtype dtype;
  int64_t row_stride;
};

struct EtfLoss {
  Matrix features, vertices, teacher;  // the teacher's data may be null
  const int64_t* labels;
  int64_t width;
  float align, distill, scale;  // the last multiplies the gradient alone
  float *losses, *gradient;     // the gradient may be null
};

struct BestAllowed {
  const float* scores;
  int64_t classes;
  const uint8_t* mask;  // may be null
  int64_t mask_stride;
  int64_t* winners;
};

// Changes each row of `values` according to the same row of the fp32 features.
struct RowUpdate {
  Matrix features;
  int64_t width;
  float* values;
  int64_t columns;
};

template <class Task>
using RowKernel = void (*)(const Task&, int64_t begin, int64_t end);

struct CpuKernels {
  void (*ascend)(const Entry<kAscentOperands>&, const Chunk&, const AscentStep&,
                 const RandomStream&);
  double (*sum_of_squares)(const char* data, Dtype, int64_t count);
  void (*accumulate_squares)(const Entry<kSquaresOperands>&, const Chunk&, int64_t rows);
  RowKernel<EtfLoss> etf_loss;
  RowKernel<BestAllowed> best_allowed;
  RowKernel<RowUpdate> divide_by_norm, normalize_backward;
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
