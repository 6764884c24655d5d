// One vector register of the instruction set that this file is being compiled for.
#pragma once

#include <float.h>

#include <utility>

#include "../common/dtypes.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Marks a lambda that must be inlined, so that its vectors stay in registers.
#define CLK_LAMBDA __attribute__((always_inline))

namespace clk::CLK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Float __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Word __attribute__((vector_size(4 * kLanes)));
typedef int32_t SignedWord __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWord __attribute__((vector_size(2 * kLanes)));
using EachLane = std::make_integer_sequence<uint32_t, kLanes>;

// A register of floats or of doubles.
template <class T>
struct Register {
  typedef T Vector __attribute__((vector_size(4 * kLanes)));
};
template <class T>
using VectorOf = typename Register<T>::Vector;
template <class T>
constexpr int kLanesOf = 4 * kLanes / sizeof(T);

struct Simd {
  using Float = CLK_ISA::Float;
  using Word = CLK_ISA::Word;

  static CLK_INLINE Float from_signed(Word word) {
    return __builtin_convertvector(SignedWord(word), Float);
  }

  static CLK_INLINE Float sqrt(Float x) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    return Float{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
  }

  // An estimate and one Newton step: a true root and a division would be bound by the divider.
  static CLK_INLINE Float rsqrt(Float x) {
#if defined(__AVX2__)
    x = x > FLT_MAX ? Float{} + FLT_MAX : x;  // the step would turn infinity into NaN
#if defined(__AVX512F__)
    const Float guess = _mm512_rsqrt14_ps(x);
#else
    const Float guess = _mm256_rsqrt_ps(x);
#endif
    return guess * (1.5f - (x * guess) * (0.5f * guess));
#else
    return 1.0f / sqrt(x);
#endif
  }

  static CLK_INLINE void multiply_wide(Word a, uint32_t b, Word& high, Word& low) {
#if defined(__AVX512F__)
    const __m512i factor = _mm512_set1_epi32(int(b));
    const __m512i even = _mm512_mul_epu32(__m512i(a), factor);
    const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(__m512i(a), 32), factor);
    high = Word(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB));
    low = Word(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB));
#elif defined(__AVX2__)
    const __m256i factor = _mm256_set1_epi32(int(b));
    const __m256i even = _mm256_mul_epu32(__m256i(a), factor);
    const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(__m256i(a), 0xB1), factor);
    high = Word(_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xB1), odd, 0xAA));
    low = Word(_mm256_blend_epi32(even, _mm256_shuffle_epi32(odd, 0xB1), 0xAA));
#else
    for (int lane = 0; lane < kLanes; ++lane) high[lane] = uint32_t(uint64_t(a[lane]) * b >> 32);
    low = a * b;
#endif
  }
};

template <uint32_t... Lane>
CLK_INLINE Word lane_numbers(std::integer_sequence<uint32_t, Lane...>) {
  return Word{Lane...};
}

// Alternates the lanes of a and b, starting at lane `First`.
template <uint32_t First, class Vector, uint32_t... Lane>
CLK_INLINE Vector zip(Vector a, Vector b, std::integer_sequence<uint32_t, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + Lane / 2 + Lane % 2 * sizeof...(Lane))...});
#endif
}

// Philox leaves element 4g + k in lane g of x[k]; this puts the elements in memory order.
template <class Vector>
CLK_INLINE void interleave(Vector (&x)[4]) {
  CLK_UNROLL
  for (int pass = 0; pass < 2; ++pass) {
    const Vector a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = zip<0>(a, c, EachLane{});
    x[1] = zip<kLanes / 2>(a, c, EachLane{});
    x[2] = zip<0>(b, d, EachLane{});
    x[3] = zip<kLanes / 2>(b, d, EachLane{});
  }
}

template <class Vector>
CLK_INLINE Vector load(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof(Vector));
  return vector;
}

template <class Vector>
CLK_INLINE void store(void* address, Vector vector) {
  memcpy(address, &vector, sizeof(Vector));
}

// The first `count` elements of a vector; the other lanes are zero. Nothing past them is touched.
template <class T>
CLK_INLINE VectorOf<T> load_first(const T* address, int64_t count) {
  [[maybe_unused]] const uint32_t words = uint32_t(count * sizeof(T) / 4);
#if defined(__AVX512F__)
  return VectorOf<T>(_mm512_maskz_loadu_ps(__mmask16((1u << words) - 1), address));
#elif defined(__AVX2__)
  const __m256i mask = __m256i(lane_numbers(EachLane{}) < words);
  return VectorOf<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(address), mask));
#else
  VectorOf<T> values = {};
  for (int lane = 0; lane < kLanesOf<T>; ++lane) values[lane] = lane < count ? address[lane] : T(0);
  return values;
#endif
}

template <class T, class... Count>
CLK_INLINE VectorOf<T> load_vector(const T* address, Count... count) {
  if constexpr (sizeof...(count)) return load_first(address, count...);
  else return load<VectorOf<T>>(address);
}

template <class T>
CLK_INLINE void store(T* address, VectorOf<T> values, int64_t count) {
  [[maybe_unused]] const uint32_t words = uint32_t(count * sizeof(T) / 4);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(address, __mmask16((1u << words) - 1), __m512(values));
#elif defined(__AVX2__)
  const __m256i mask = __m256i(lane_numbers(EachLane{}) < words);
  _mm256_maskstore_ps(reinterpret_cast<float*>(address), mask, __m256(values));
#else
  for (int lane = 0; lane < kLanesOf<T>; ++lane)
    if (lane < count) address[lane] = values[lane];
#endif
}

CLK_INLINE Float load_floats(const void* address, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return load<Float>(address);
  return widen<Simd>(__builtin_convertvector(load<HalfWord>(address), Word), dtype);
}

// Fewer elements than a vector holds; the other lanes are zero.
CLK_INLINE Float load_floats(const void* address, Dtype dtype, int64_t count) {
  if (dtype == Dtype::kFloat32) return load_first(static_cast<const float*>(address), count);
  char padded[sizeof(Float)] = {};
  memcpy(padded, address, size_t(count) * width_of(dtype));
  return load_floats(padded, dtype);
}

template <class Vector, int Side>
CLK_INLINE void transpose(Vector (&square)[Side]) {
  constexpr std::make_integer_sequence<uint32_t, Side> each_lane;
  CLK_UNROLL
  for (int pass = 1; pass < Side; pass *= 2) {
    Vector zipped[Side];
    CLK_UNROLL
    for (int row = 0; row < Side / 2; ++row) {
      zipped[2 * row] = zip<0>(square[row], square[row + Side / 2], each_lane);
      zipped[2 * row + 1] = zip<Side / 2>(square[row], square[row + Side / 2], each_lane);
    }
    CLK_UNROLL
    for (int row = 0; row < Side; ++row) square[row] = zipped[row];
  }
}

CLK_INLINE float sum_lanes(Float x) {
  CLK_UNROLL
  for (int pass = 1; pass < kLanes; pass *= 2)
    x = zip<0>(x, x, EachLane{}) + zip<kLanes / 2>(x, x, EachLane{});
  return x[0];
}

}  // namespace clk::CLK_ISA
