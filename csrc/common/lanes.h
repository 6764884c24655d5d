// The element maths is written once, over a "lanes" type: one float on the GPU (below), a whole
// vector register on the CPU (cpu/simd.h).
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// Everything is inlined, so code built for one instruction set is never linked into another's.
#ifdef __CUDACC__
#define CLK_INLINE __host__ __device__ __forceinline__
#define CLK_UNROLL _Pragma("unroll")
#else
#define CLK_INLINE inline __attribute__((always_inline))
#define CLK_UNROLL _Pragma("GCC unroll 16")
#endif

namespace clk {

template <class To, class From>
CLK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
CLK_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

CLK_INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
CLK_INLINE int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

struct OneLane {
  using Float = float;
  using Word = uint32_t;

  static CLK_INLINE Float from_signed(Word word) { return float(int32_t(word)); }
  static CLK_INLINE Float sqrt(Float x) { return sqrtf(x); }

  static CLK_INLINE Float rsqrt(Float x) {
#ifdef __CUDA_ARCH__
    return rsqrtf(x);
#else
    return 1.0f / sqrtf(x);
#endif
  }

  static CLK_INLINE void multiply_wide(Word a, uint32_t b, Word& high, Word& low) {
    const uint64_t product = uint64_t(a) * b;
    high = Word(product >> 32);
    low = Word(product);
  }
};

}  // namespace clk
