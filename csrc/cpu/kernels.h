// The CPU kernels of one instruction set. Each works on one chunk; module.cpp adds the threads.
#pragma once

#include "../common/ascent.h"
#include "../common/batch.h"
#include "../common/dots.h"
#include "../common/penalty.h"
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

// One of the two strides is 1.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  CLK_INLINE T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  CLK_INLINE Strided transposed() const { return {data, column_stride, row_stride}; }
};

// out = scale × left × right + addend, where the last may be null, `out` itself, or one row.
template <class T>
struct Product {
  Strided<const T> left, right;
  T* out;
  int64_t rows, depth, columns, out_stride;
  const T* addend = nullptr;
  int64_t addend_stride = 0;
  T scale = 1;

  CLK_INLINE Product part(int64_t top, int64_t height, int64_t first, int64_t width) const {
    Product own = *this;
    own.left.data = left.at(top, 0), own.right.data = right.at(0, first);
    own.out += top * out_stride + first, own.rows = height, own.columns = width;
    if (addend) own.addend += top * addend_stride + first;
    return own;
  }
};

// Memory that the calling thread keeps from call to call. kShared is for what other threads read too.
enum class Room { kOperands, kResults, kShared, kCount };
void* thread_room(Room, int64_t bytes);

// Says that a new tensor is about to be written whole.
void expect_result(uintptr_t address, int64_t bytes);

// Dense fp32 images [samples, height, width, channels].
struct Images {
  float* data;
  int64_t samples, height, width, channels;
};

// 3 × 3 filters, whose nine taps are evenly spaced. The input's gradient is the convolution with
// inputs and outputs exchanged, and with the taps running backwards.
struct Filters {
  const float* data;
  int64_t inputs, outputs, input_stride, output_stride, tap_stride;
};

// The output becomes relu(output × scale + bias + residual). Each pointer may be null.
struct Epilogue {
  float *scale, *bias, *residual;
  bool relu;
};

struct Convolution {
  Images images, output;
  Filters filters;
  Epilogue epilogue;
  int64_t block;  // the most tiles at a time
  float* kept;  // all transformed filters, or null if each block transforms them as it goes
};

struct FilterGradient {
  Images images, grads;
  int64_t block;  // the most tiles at a time
};

struct ConvolutionKernels {
  int64_t (*kept_size)(const Convolution&);
  void (*keep_filters)(const Convolution&, int64_t share, int64_t shares);
  using Convolve = void (*)(const Convolution&, int64_t begin, int64_t end, int64_t share, int64_t shares);
  Convolve forward, backward;
  void (*sum_filter_gradients)(const FilterGradient&, int64_t begin, int64_t end, int64_t share,
                               int64_t shares, float* sums);
};

// Fp32 values [samples, heads, tokens, width], whose last stride is 1.
struct Heads {
  float* data;
  int64_t sample_stride, head_stride, token_stride;
};

// In the forward pass the three gradients are null. In the backward pass `output` is its gradient.
struct Attention {
  Heads query, key, value, output, query_grad, key_grad, value_grad;
  int64_t queries, keys, width;
  float scale;
};

// `out` is the GELU of the inputs, or their gradient if `grads` is given.
struct Gelu {
  const float *inputs, *grads;
  float* out;
};

// `products` is features × (in − out), [rows, classes].
// It ends in a spare vector's worth of room.
struct OvaRows {
  Matrix features;
  int64_t width;
  float* products;
  int64_t classes;
  float temperature;
};

struct OvaScores : OvaRows {
  const int64_t* task_sizes;
  int64_t tasks;
  float* scores;
  Matrix logits;     // only to predict
  int64_t* winners;  // null unless it predicts
};

// Replaces each product by the loss's derivative in it.
struct OvaLoss : OvaRows {
  const int64_t* labels;
  float positive, scale;
  float *losses, *along;
};

// Each layer's keys are `frozen` rows of `keys`, then its rows of `fresh`. All are dense fp32.
struct PromptKeys {
  const float *keys, *fresh, *attention;  // the last may be null
  int64_t components, frozen, width;
  float *weighted, *squared;
};

// Turns dots into cosines, and squared norms into inverse norms.
struct PromptCosines {
  float *dots, *squares;
  int64_t columns;
};

// For the trained components, in place: from the gradient of `weighted`, and -2 times that of
// `squared`, to those of the keys and the attention.
struct KeyGradients {
  const float *fresh, *attention;
  int64_t width;
  float *by_weighted, *by_squared;
};

// A piece of this many columns, of the prompts and of their gradient, stays in the cache.
constexpr int64_t kMixPiece = 2048;

// All are dense. A prompt has `length` elements, in `pieces` pieces, and each piece leaves its own
// part of the cosines' gradient: [layers, pieces, batch, trained components].
struct MixingGradients {
  const float *grad, *prompts, *cosines;
  int64_t layers, batch, components, frozen, length, pieces;
  float *by_prompts, *by_cosines;
};

// One spatial axis of a convolution. Output position p and kernel tap t read input position
// p × stride + t × dilation − padding.
struct ConvolutionAxis {
  int64_t inputs, outputs, taps, stride, padding, dilation;
};

// Fp32 values [samples, channels, positions]. One of the last two strides is 1.
struct Activations {
  const float* data;
  int64_t channels, sample_stride, channel_stride, position_stride;
};

// The input channels of one register tile of per-sample gradients.
constexpr int kInputBlock = 6;

// A few samples of a convolution's inputs and output gradients, and the dense total
// [output channels, input channels, taps] that their squared weight gradients are added to.
struct GradientSquares {
  Activations inputs, grads;
  ConvolutionAxis vertical, horizontal;
  int64_t samples;
  float* packed_inputs;  // [samples, blocks of input channels, positions, kInputBlock]
  float* total;
};

struct GradientSquaresKernels {
  int64_t panel;  // the output channels of one register tile
  void (*pack_inputs)(const GradientSquares&, int64_t sample, int64_t begin, int64_t end);
  void (*pack_grads)(const GradientSquares&, int64_t first_output, float* packed);
  void (*add_blocks)(const GradientSquares&, int64_t first_output, const float* packed,
                     int64_t begin, int64_t end, float* squares);
};

// The tensors of a batch normalisation, all dense and of one dtype and memory order.
struct NormTensors {
  char* inputs;
  char* residual;  // forward only, and may be null
  char* grad;      // backward only
  // Backward through a ReLU after a residual sum: the forward's output, whose sign masks the
  // gradient, and the residual's gradient, which is the masked one. Otherwise both are null.
  char *output, *masked;
  char* result;  // the output, or the inputs' gradient
  Dtype dtype;
  bool relu;
};

// The rows of a table of per-channel numbers. With c = x − mean, the output is c × scale + bias,
// and the inputs' gradient is grad × scale − c × slope − offset.
enum NormCoefficient { kMean, kScale, kBias, kSlope, kOffset, kNormCoefficients };

// Some elements of one segment: `runs` runs of `length` consecutive elements. Element i of a run
// takes column i mod `period` of the coefficients and the sums. The period is in whole vectors.
struct NormPiece {
  int64_t begin, length, runs, run_stride, period;
  const float* coefficients;  // [kNormCoefficients, period]
};

struct NormKernels {
  // Adds to [2, period] sums: of x and x² in the forward pass, and of grad and grad × x backward.
  void (*sum)(const NormTensors&, const NormPiece&, double* sums);
  void (*write)(const NormTensors&, const NormPiece&);
};

template <class Task>
using RowKernel = void (*)(const Task&, int64_t begin, int64_t end);

constexpr int kMostLanes = 16;

struct CpuKernels {
  void (*ascend)(const Entry<kAscentOperands>&, const Chunk&, const AscentStep&,
                 const RandomStream&);
  double (*sum_of_squares)(const char* data, Dtype, int64_t count);
  void (*accumulate_squares)(const Entry<kSquaresOperands>&, const Chunk&, int64_t rows);
  RowKernel<EtfLoss> etf_loss;
  RowKernel<BestAllowed> best_allowed;
  RowKernel<RowUpdate> divide_by_norm, normalize_backward;
  void (*multiply_floats)(const Product<float>&);
  void (*multiply_doubles)(const Product<double>&);
  void (*transpose)(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                    int64_t to_stride);
  ConvolutionKernels convolution[2];  // for a stride of 1, and of 2
  void (*attend)(const Attention&, int64_t sample, int64_t head);
  RowKernel<Gelu> gelu;
  RowKernel<OvaScores> ova_scores;
  RowKernel<OvaLoss> ova_loss;
  RowKernel<PromptKeys> prompt_keys;
  RowKernel<PromptCosines> prompt_cosines;
  RowKernel<KeyGradients> key_gradients;
  RowKernel<MixingGradients> mixing_gradients;
  double (*penalize)(const Entry<kPenaltyOperands>&, const Chunk&, float weight, bool adds);
  Dots<1> (*dot)(const Entry<2>&, const Chunk&);
  Dots<kGramSide> (*gram[2])(const Entry<2 * kGramSide>&, const Chunk&);  // off the diagonal, and on
  void (*add)(const Entry<kAddOperands>&, const Chunk&, float alpha);
  // Room for two images' bytes, and for 2 × kMostLanes floats a channel.
  void (*assemble)(const Assembly&, int64_t begin, int64_t end, uint8_t* bytes, float* statistics);
  GradientSquaresKernels gradient_squares;
  NormKernels norm_forward, norm_backward;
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
