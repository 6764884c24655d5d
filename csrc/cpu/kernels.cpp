// Compiled once for each instruction set, with CLK_ISA naming it.
#include "kernels.h"

#include "ascent.h"
#include "squares.h"

namespace clk::CLK_ISA {

const CpuKernels kernels = {ascend_chunk, sum_of_squares, accumulate_squares_chunk};

}  // namespace clk::CLK_ISA
