// Host side: batch normalisation over segments of a batch. It cuts each segment into pieces for the
// threads, and turns a channel's sums into its coefficients. The pieces do not depend on the number
// of threads, so neither does the result.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "row_ops.h"

namespace clk {

// The samples of each segment, the channels, the positions, and whether the channels are last.
using NormShape = std::tuple<std::vector<int64_t>, int64_t, int64_t, bool>;
using Coefficients = std::array<float, kNormCoefficients>;

// For each channel, segment after segment: `before(segment, channel)` gives the coefficients that
// the summing pass needs, and `after(segment, channel, count, sum, sum of products)` those of the
// writing pass. Here each channel is a plane of every sample, and goes to one thread.
template <class Before, class After>
void normalize_planes(const NormKernels& kernels, const NormTensors& tensors, const NormShape& shape,
                      [[maybe_unused]] int threads, Before before, After after) {
  const std::vector<int64_t>& sizes = std::get<0>(shape);
  const int64_t channels = std::get<1>(shape), positions = std::get<2>(shape);
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
  for (int64_t channel = 0; channel < channels; ++channel) {
    alignas(64) float table[kNormCoefficients][kMostLanes];
    const auto fill = [&](const Coefficients& values) {
      for (int k = 0; k < kNormCoefficients; ++k) std::fill_n(table[k], kMostLanes, values[k]);
    };
    int64_t begin = channel * positions;
    for (size_t segment = 0; segment < sizes.size(); ++segment) {
      const NormPiece piece = {begin, positions, sizes[segment], channels * positions, kMostLanes, table[0]};
      alignas(64) double sums[2 * kMostLanes] = {};
      fill(before(segment, channel));
      kernels.sum(tensors, piece, sums);
      fill(after(segment, channel, double(sizes[segment] * positions),
                 std::accumulate(sums, sums + kMostLanes, 0.0),
                 std::accumulate(sums + kMostLanes, sums + 2 * kMostLanes, 0.0)));
      kernels.write(tensors, piece);
      begin += sizes[segment] * channels * positions;
    }
  }
}

// The same where the channels are last. A segment is one run whose period holds whole vectors and
// whole pixels, so that no lane is idle for any number of channels.
template <class Before, class After>
void normalize_pixels(const NormKernels& kernels, const NormTensors& tensors, const NormShape& shape,
                      [[maybe_unused]] int threads, Before before, After after) {
  // With this many periods in a piece, clearing and adding up its sums is a small part of its time.
  constexpr int64_t kLeastPeriods = 64;
  const std::vector<int64_t>& sizes = std::get<0>(shape);
  const int64_t channels = std::get<1>(shape), positions = std::get<2>(shape);
  const int64_t period = std::lcm<int64_t>(channels, kMostLanes);
  const int64_t piece_length = period * std::max(kLeastPeriods, kChunkSize / period);
  const int64_t longest = *std::max_element(sizes.begin(), sizes.end()) * positions * channels;
  std::vector<float> table(kNormCoefficients * period);
  std::vector<double> sums(divide_up(longest, piece_length) * 2 * period);
  const auto fill = [&](int64_t channel, const Coefficients& values) {
    for (int k = 0; k < kNormCoefficients; ++k)
      for (int64_t column = channel; column < period; column += channels)
        table[k * period + column] = values[k];
  };
  int64_t begin = 0;
  for (size_t segment = 0; segment < sizes.size(); ++segment) {
    const int64_t length = sizes[segment] * positions * channels, pieces = divide_up(length, piece_length);
    const auto piece = [&](int64_t index) {
      const int64_t start = index * piece_length;
      return NormPiece{begin + start, lesser(piece_length, length - start), 1, 0, period, table.data()};
    };
    for (int64_t channel = 0; channel < channels; ++channel) fill(channel, before(segment, channel));
    // Both loops give a thread the same pieces, so the second finds them in that thread's cache.
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1 && pieces > 1)
    for (int64_t index = 0; index < pieces; ++index) {
      double* partial = sums.data() + index * 2 * period;
      std::fill_n(partial, 2 * period, 0.0);
      kernels.sum(tensors, piece(index), partial);
    }
    for (int64_t index = 1; index < pieces; ++index)
      for (int64_t column = 0; column < 2 * period; ++column) sums[column] += sums[index * 2 * period + column];
    for (int64_t channel = 0; channel < channels; ++channel) {
      double sum = 0, products = 0;
      for (int64_t column = channel; column < period; column += channels)
        sum += sums[column], products += sums[period + column];
      fill(channel, after(segment, channel, double(sizes[segment] * positions), sum, products));
    }
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1 && pieces > 1)
    for (int64_t index = 0; index < pieces; ++index) kernels.write(tensors, piece(index));
    begin += length;
  }
}

template <class Before, class After>
void normalize(const NormKernels& kernels, const NormTensors& tensors, const NormShape& shape,
               int threads, Before before, After after) {
  const auto& [sizes, channels, positions, channels_last] = shape;
  const int64_t count = std::accumulate(sizes.begin(), sizes.end(), int64_t(0)) * channels * positions;
  expect_result(uintptr_t(tensors.result), count * width_of(tensors.dtype));
  // Waking the other threads costs more than they save on a small tensor.
  if (count <= kChunkSize) threads = 1;
  if (channels_last) normalize_pixels(kernels, tensors, shape, threads, before, after);
  else normalize_planes(kernels, tensors, shape, threads, before, after);
}

// `statistics` gets [segments, 2, channels] means and inverse deviations. The residual, the running
// statistics and their count of batches may be null. Without a momentum they are plain averages.
inline void batch_norm(uintptr_t output, uintptr_t inputs, uintptr_t residual, uint8_t dtype,
                       const NormShape& shape, uintptr_t weight, uintptr_t bias, bool relu,
                       uintptr_t statistics, uintptr_t running_mean, uintptr_t running_var,
                       uintptr_t batches, std::optional<double> momentum, double eps, int threads) {
  const NormTensors tensors = {at<char>(inputs), at<char>(residual), nullptr, nullptr, nullptr,
                               at<char>(output), Dtype(dtype), relu};
  const int64_t channels = std::get<1>(shape), earlier = batches ? *at<int64_t>(batches) : 0;
  const auto after = [&](int64_t segment, int64_t channel, double count, double sum, double squares) {
    const double mean = sum / count, variance = std::max(squares / count - mean * mean, 0.0);
    const float inverse = float(1 / sqrt(variance + eps));
    at(statistics)[2 * segment * channels + channel] = float(mean);
    at(statistics)[(2 * segment + 1) * channels + channel] = inverse;
    if (running_mean) {
      const double share = momentum.value_or(1.0 / double(earlier + segment + 1));
      float &kept_mean = at(running_mean)[channel], &kept_variance = at(running_var)[channel];
      kept_mean = float((1 - share) * kept_mean + share * mean);
      kept_variance = float((1 - share) * kept_variance + share * variance * count / (count - 1));
    }
    return Coefficients{float(mean), inverse * at(weight)[channel], at(bias)[channel]};
  };
  normalize(active->norm_forward, tensors, shape, threads, [](int64_t, int64_t) { return Coefficients{}; }, after);
  if (batches) *at<int64_t>(batches) += int64_t(std::get<0>(shape).size());
}

// `output` and `residual_grad` are null unless the ReLU follows a residual sum.
inline void batch_norm_backward(uintptr_t input_grad, uintptr_t residual_grad, uintptr_t grad,
                                uintptr_t inputs, uintptr_t output, uint8_t dtype,
                                const NormShape& shape, uintptr_t weight, uintptr_t bias, bool relu,
                                uintptr_t statistics, uintptr_t weight_grad, uintptr_t bias_grad,
                                int threads) {
  const NormTensors tensors = {at<char>(inputs), nullptr, at<char>(grad), at<char>(output),
                               at<char>(residual_grad), at<char>(input_grad), Dtype(dtype), relu};
  const int64_t channels = std::get<1>(shape);
  const auto inverse_of = [&](int64_t segment, int64_t channel) {
    return at(statistics)[(2 * segment + 1) * channels + channel];
  };
  const auto before = [&](int64_t segment, int64_t channel) {
    return Coefficients{at(statistics)[2 * segment * channels + channel],
                        inverse_of(segment, channel) * at(weight)[channel], at(bias)[channel]};
  };
  const auto after = [&](int64_t segment, int64_t channel, double count, double sum, double products) {
    Coefficients values = before(segment, channel);
    const double inverse = inverse_of(segment, channel);
    const double by_weight = (products - values[kMean] * sum) * inverse;
    at(weight_grad)[channel] = float(by_weight + (segment ? at(weight_grad)[channel] : 0));
    at(bias_grad)[channel] = float(sum + (segment ? at(bias_grad)[channel] : 0));
    values[kSlope] = float(values[kScale] * inverse * by_weight / count);
    values[kOffset] = float(values[kScale] * sum / count);
    return values;
  };
  normalize(active->norm_backward, tensors, shape, threads, before, after);
}

}  // namespace clk
