// Compiled once for each instruction set, with CLK_ISA naming it.
#include "kernels.h"

#include "ascent.h"
#include "attention.h"
#include "batch.h"
#include "batch_norm.h"
#include "convolution.h"
#include "dots.h"
#include "etf.h"
#include "gelu.h"
#include "gradient_squares.h"
#include "mixing.h"
#include "ova.h"
#include "penalty.h"
#include "product.h"
#include "prompts.h"
#include "squares.h"

namespace clk::CLK_ISA {

const CpuKernels kernels = {
    ascend_chunk,
    sum_of_squares,
    accumulate_squares_chunk,
    etf_loss_rows,
    best_allowed_rows,
    divide_by_norm_rows,
    normalize_backward_rows,
    multiply<float>,
    multiply<double>,
    transpose_rows<false, float>,
    {kDenseConvolution, kStridedConvolution},
    attend,
    gelu_elements,
    ova_scores_rows,
    ova_loss_rows,
    prompt_keys_rows,
    prompt_cosines_rows,
    key_gradients_rows,
    mixing_pieces,
    penalize_chunk,
    dots_chunk<1>,
    {dots_chunk<kGramSide>, dots_chunk<kGramSide, true>},
    add_chunk,
    assemble_samples,
    {kOutputPanel, pack_inputs, pack_grads, add_gradient_squares},
    kNormForward,
    kNormBackward,
};

}  // namespace clk::CLK_ISA
