// Compiled once for each instruction set, with CLK_ISA naming it.
#include "kernels.h"

#include "ascent.h"
#include "etf.h"
#include "squares.h"

namespace clk::CLK_ISA {

const CpuKernels kernels = {
    ascend_chunk,      sum_of_squares,      accumulate_squares_chunk, etf_loss_rows,
    best_allowed_rows, divide_by_norm_rows, normalize_backward_rows,
};

}  // namespace clk::CLK_ISA
