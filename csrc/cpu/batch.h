// Batch assembly, a sample at a time: the bytes are put in order in the cache, then widened.
#pragma once

#include "../common/batch.h"
#include "simd.h"

namespace clk::CLK_ISA {

typedef uint8_t Run __attribute__((vector_size(16)));

CLK_INLINE Run reversed(Run run) {
#ifdef __clang__
  return __builtin_shufflevector(run, run, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
#else
  return __builtin_shuffle(run, Run{15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0});
#endif
}

// A row is too short for memcpy to pay. Its last run overlaps the one before.
template <bool Flipped>
CLK_INLINE void copy_row(uint8_t* to, const uint8_t* from, int count) {
  if (count < 16) {
    for (int x = 0; x < count; ++x) to[x] = from[Flipped ? count - 1 - x : x];
    return;
  }
  for (int start = 0; start < count; start += 16) {
    const int x = lesser(start, count - 16);
    store(to + x, Flipped ? reversed(load<Run>(from + count - 16 - x)) : load<Run>(from + x));
  }
}

// Both are [channels, height, width].
static void crop_planes(const Assembly& task, Crop crop, const uint8_t* from, uint8_t* to) {
  const int height = task.height, width = task.width;
  const int count = width - (crop.across < 0 ? -crop.across : crop.across);
  const int read_at = crop.across > 0 ? crop.across : 0, unflipped = read_at - crop.across;
  const int write_at = crop.flipped ? width - unflipped - count : unflipped;
  memset(to, 0, size_t(task.size()));
  if (count <= 0) return;
  for (int plane = 0; plane < task.channels * height; plane += height)
    for (int y = crop.down < 0 ? -crop.down : 0; y < height && y < height - crop.down; ++y) {
      uint8_t* target = to + (plane + y) * width + write_at;
      const uint8_t* source = from + (plane + y + crop.down) * width + read_at;
      crop.flipped ? copy_row<true>(target, source, count) : copy_row<false>(target, source, count);
    }
}

// [rows, columns] to [columns, rows]. The compiler vectorises it where a side is known to be 3.
CLK_INLINE void transpose(const uint8_t* __restrict from, uint8_t* __restrict to, int64_t rows,
                          int64_t columns) {
  if (rows == 3)
    for (int64_t j = 0; j < columns; ++j)
      for (int i = 0; i < 3; ++i) to[3 * j + i] = from[i * columns + j];
  else if (columns == 3)
    for (int64_t i = 0; i < rows; ++i)
      for (int j = 0; j < 3; ++j) to[j * rows + i] = from[3 * i + j];
  else
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j) to[j * rows + i] = from[i * columns + j];
}

// The image as [channels, height, width]: where it lies, or in `spare`.
static const uint8_t* planes_of(const Assembly& task, const ImageSource& source,
                                const uint8_t* image, uint8_t* spare) {
  const int64_t channels = task.channels, width = task.width, pixels = task.height * width;
  const int64_t step = source.column_stride;
  if (source.row_stride == width * step) {
    if (step == 1 && (channels == 1 || source.channel_stride == pixels)) return image;
    if (step == channels && source.channel_stride == 1)
      return transpose(image, spare, pixels, channels), spare;
  }
  uint8_t* next = spare;
  for (int64_t c = 0; c < channels; ++c)
    for (int64_t y = 0; y < task.height; ++y)
      for (int64_t x = 0; x < width; ++x)
        *next++ = image[c * source.channel_stride + y * source.row_stride + x * step];
  return spare;
}

CLK_INLINE Float load_bytes(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return Simd::from_signed(Word(_mm512_cvtepu8_epi32(load<__m128i>(bytes))));
#elif defined(__AVX2__)
  return Simd::from_signed(Word(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)))));
#else
  return Simd::from_signed(Word{bytes[0], bytes[1], bytes[2], bytes[3]});
#endif
}

// x / 255 to the last bit for each of the 256 bytes, which leaves the divider to the spread.
CLK_INLINE Float over_255(Float x) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(x, Float{} + 0x1.010102p-8f, x * -0x1.fdfdfep-33f);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(x, Float{} + 0x1.010102p-8f, x * -0x1.fdfdfep-33f);
#else
  return x / 255.0f;
#endif
}

// `statistics` holds `period` vectors of means, each followed by one of spreads, and may be null.
template <bool Float32>
static void widen_bytes(const uint8_t* bytes, int64_t count, const float* statistics,
                        int64_t period, char* out, Dtype dtype) {
  int64_t phase = 0;
  const auto write = [&](const uint8_t* from, int64_t index, size_t lanes) {
    Float x = over_255(load_bytes(from));
    if (statistics) {
      const float* own = statistics + 2 * kLanes * phase;
      x = (x - load<Float>(own)) / load<Float>(own + kLanes);
      phase = phase + 1 == period ? 0 : phase + 1;
    }
    if (Float32) return void(memcpy(out + 4 * index, &x, 4 * lanes));
    const HalfWord bits = __builtin_convertvector(round_to_nearest<Simd>(x, dtype), HalfWord);
    memcpy(out + 2 * index, &bits, 2 * lanes);
  };
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) write(bytes + index, index, kLanes);
  if (index == count) return;
  uint8_t rest[kLanes] = {};
  memcpy(rest, bytes + index, size_t(count - index));
  write(rest, index, size_t(count - index));
}

static void assemble_samples(const Assembly& task, int64_t begin, int64_t end, uint8_t* bytes,
                             float* statistics) {
  const int64_t channels = task.channels, size = task.size(), pixels = size / channels;
  const bool interleaved = task.channels_last && channels > 1;
  if (!task.mean && !task.spread) statistics = nullptr;
  for (int64_t vector = 0; statistics && vector < channels; ++vector)
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t c = interleaved ? (vector * kLanes + lane) % channels : vector;
      statistics[2 * kLanes * vector + lane] = task.mean ? task.mean[c] : 0.0f;
      statistics[2 * kLanes * vector + kLanes + lane] = task.spread ? task.spread[c] : 1.0f;
    }
  const auto widen = task.dtype == Dtype::kFloat32 ? widen_bytes<true> : widen_bytes<false>;
  for (int64_t sample = begin; sample < end; ++sample) {
    const ImageSource& source = task.source_of(sample);
    const uint8_t* image = planes_of(task, source, task.image_of(source, sample), bytes);
    if (task.rng) crop_planes(task, task.crop_of(sample), image, bytes + size), image = bytes + size;
    char* out = task.out + sample * size * width_of(task.dtype);
    if (interleaved) {
      uint8_t* spare = image == bytes ? bytes + size : bytes;
      transpose(image, spare, channels, pixels);
      widen(spare, size, statistics, channels, out, task.dtype);
      continue;
    }
    for (int64_t c = 0; c < channels; ++c)
      widen(image + c * pixels, pixels, statistics ? statistics + 2 * kLanes * c : nullptr, 1,
            out + c * pixels * width_of(task.dtype), task.dtype);
  }
}

}  // namespace clk::CLK_ISA
