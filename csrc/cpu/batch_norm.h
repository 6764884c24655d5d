// Batch normalisation with a residual sum and a ReLU. Each direction has one pass that sums and
// one that writes. Both memory orders are cut into a `NormPiece`, so they share these kernels.
#pragma once

#include "elements.h"

namespace clk::CLK_ISA {

// A column's coefficients and sums stay in registers for this many periods. More would read more
// places in memory at once than the prefetcher follows.
constexpr int64_t kBand = 8;

// Calls column_work(column, each) for the vectors of one column in a band of periods.
// each(work) then calls work(index) for those vectors, or work(index, count) for a partial one.
template <class ColumnWork>
CLK_INLINE void for_each_band(const NormPiece& piece, ColumnWork column_work) {
  const int64_t period = piece.period;
  for (int64_t run = 0; run < piece.runs; ++run) {
    const int64_t begin = piece.begin + run * piece.run_stride, end = begin + piece.length;
    for (int64_t top = begin; top < end; top += kBand * period) {
      const int64_t bottom = lesser(top + kBand * period, end);
      for (int64_t column = 0; column < lesser(period, end - top); column += kLanes)
        column_work(column, [&](auto work) CLK_LAMBDA {
          int64_t index = top + column;
          for (; index + kLanes <= bottom; index += period) work(index);
          if (index < bottom) work(index, bottom - index);
        });
    }
  }
}

// A tensor that is read once from memory, while the same place in the next band is fetched.
template <bool AllFloat32>
struct Stream : Span<AllFloat32> {
  int64_t ahead;

  CLK_INLINE Stream(char* address, Dtype dtype, const NormPiece& piece)
      : Span<AllFloat32>(address, dtype), ahead(kBand * (piece.period < 64 ? 64 : piece.period)) {}

  CLK_INLINE void fetch(int64_t index) const {
    const uintptr_t address = uintptr_t(this->data) + (index + ahead) * width_of(this->dtype());
    __builtin_prefetch(reinterpret_cast<char*>(address), 0, 2);
  }

  template <class... Count>
  CLK_INLINE Float read(int64_t index, Count... count) const {
    fetch(index);
    return (*this)(index, count...);
  }

  template <class... Count>
  CLK_INLINE void write(int64_t index, Float values, Count... count) const {
    fetch(index);
    this->set(index, values, count...);
  }
};

// The sums of a and of a × b for each lane. In float64 a variance can be taken from raw sums, also
// where the mean is thousands of times the deviation.
struct LaneSums {
  using Wide = WideSum<>;
  Wide::Doubles plain[2] = {}, products[2] = {};

  CLK_INLINE void add(Float a, Float b) {
    plain[0] += Wide::widened<0>(a), products[0] += Wide::widened<0>(a) * Wide::widened<0>(b);
    plain[1] += Wide::widened<1>(a), products[1] += Wide::widened<1>(a) * Wide::widened<1>(b);
  }

  CLK_INLINE void add_to(double* sums, int64_t period) const {
    CLK_UNROLL
    for (int half = 0; half < 2; ++half) {
      double* to = sums + half * kLanes / 2;
      store(to, load<Wide::Doubles>(to) + plain[half]);
      store(to + period, load<Wide::Doubles>(to + period) + products[half]);
    }
  }
};

// The coefficients of one vector of columns.
struct NormColumn {
  Float mean, scale, bias, slope, offset;

  CLK_INLINE NormColumn(const NormPiece& piece, int64_t column) {
    const auto row = [&](int k) { return floats(piece.coefficients + k * piece.period + column); };
    mean = row(kMean), scale = row(kScale), bias = row(kBias);
    slope = row(kSlope), offset = row(kOffset);
  }

  CLK_INLINE Float normalized(Float x) const { return (x - mean) * scale + bias; }
};

CLK_INLINE Float through_relu(Float grad, Float output) { return output <= 0.0f ? Float{} : grad; }

template <bool AllFloat32>
static void sum_inputs(const NormTensors tensors, const NormPiece piece, double* sums) {
  const Stream<AllFloat32> inputs(tensors.inputs, tensors.dtype, piece);
  for_each_band(piece, [&](int64_t column, auto each) CLK_LAMBDA {
    LaneSums lanes;
    each([&](int64_t index, auto... count) CLK_LAMBDA {
      const Float x = inputs.read(index, count...);
      lanes.add(x, x);
    });
    lanes.add_to(sums + column, piece.period);
  });
}

template <bool AllFloat32>
static void write_outputs(const NormTensors tensors, const NormPiece piece) {
  const auto stream = [&](char* data) { return Stream<AllFloat32>(data, tensors.dtype, piece); };
  const auto inputs = stream(tensors.inputs), residual = stream(tensors.residual),
             result = stream(tensors.result);
  for_each_band(piece, [&](int64_t column, auto each) CLK_LAMBDA {
    const NormColumn channel(piece, column);
    each([&](int64_t index, auto... count) CLK_LAMBDA {
      Float y = channel.normalized(inputs.read(index, count...));
      if (tensors.residual) y += residual.read(index, count...);
      if (tensors.relu) y = y < 0.0f ? Float{} : y;  // NaN stays, as in torch
      result.write(index, y, count...);
    });
  });
}

// Without a residual the ReLU's input is computed again, which saves reading the output.
template <bool AllFloat32>
static void sum_grads(const NormTensors tensors, const NormPiece piece, double* sums) {
  const auto stream = [&](char* data) { return Stream<AllFloat32>(data, tensors.dtype, piece); };
  const auto inputs = stream(tensors.inputs), grads = stream(tensors.grad),
             output = stream(tensors.output), masked = stream(tensors.masked);
  for_each_band(piece, [&](int64_t column, auto each) CLK_LAMBDA {
    const NormColumn channel(piece, column);
    LaneSums lanes;
    each([&](int64_t index, auto... count) CLK_LAMBDA {
      const Float x = inputs.read(index, count...);
      Float grad = grads.read(index, count...);
      if (tensors.output) {
        grad = through_relu(grad, output.read(index, count...));
        masked.write(index, grad, count...);
      } else if (tensors.relu) {
        grad = through_relu(grad, channel.normalized(x));
      }
      lanes.add(grad, x);
    });
    lanes.add_to(sums + column, piece.period);
  });
}

template <bool AllFloat32>
static void write_input_grads(const NormTensors tensors, const NormPiece piece) {
  const auto stream = [&](char* data) { return Stream<AllFloat32>(data, tensors.dtype, piece); };
  const auto inputs = stream(tensors.inputs), result = stream(tensors.result),
             grads = stream(tensors.masked ? tensors.masked : tensors.grad);
  const bool masks = tensors.relu && !tensors.masked;
  for_each_band(piece, [&](int64_t column, auto each) CLK_LAMBDA {
    const NormColumn channel(piece, column);
    each([&](int64_t index, auto... count) CLK_LAMBDA {
      const Float x = inputs.read(index, count...);
      Float grad = grads.read(index, count...);
      if (masks) grad = through_relu(grad, channel.normalized(x));
      const Float along = (x - channel.mean) * channel.slope + channel.offset;
      result.write(index, grad * channel.scale - along, count...);
    });
  });
}

// Picks the version of a kernel that has no conversions, where the tensors are fp32.
template <auto Float32, auto AnyDtype, class... Sums>
static void by_dtype(const NormTensors& tensors, const NormPiece& piece, Sums... sums) {
  (tensors.dtype == Dtype::kFloat32 ? Float32 : AnyDtype)(tensors, piece, sums...);
}

constexpr NormKernels kNormForward = {by_dtype<sum_inputs<true>, sum_inputs<false>, double*>,
                                      by_dtype<write_outputs<true>, write_outputs<false>>};
constexpr NormKernels kNormBackward = {by_dtype<sum_grads<true>, sum_grads<false>, double*>,
                                       by_dtype<write_input_grads<true>, write_input_grads<false>>};

}  // namespace clk::CLK_ISA
