// The exact GELU, x·Φ(x), and its derivative Φ(x) + x·φ(x).
#pragma once

#include "rows.h"
#include "sigmoid.h"

namespace clk::CLK_ISA {

static void gelu_elements(const Gelu& task, int64_t begin, int64_t end) {
  const float *inputs = task.inputs + begin, *grads = task.grads ? task.grads + begin : nullptr;
  float* out = task.out + begin;
  for_each_vector(end - begin, [&](int64_t index, auto... count) CLK_LAMBDA {
    __builtin_prefetch(inputs + index + 1024, 0, 2);
    __builtin_prefetch(out + index + 1024, 1, 2);
    const Float x = floats(inputs + index, count...), bell = decay(0.5f * x * x);
    // The tail 1 − Φ(|x|) is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
    const Float t = 1.0f / (1.0f + 0.2316419f * (x < 0.0f ? -x : x));
    const Float density = 0.39894228f * bell;
    const Float tail =
        density * t * polynomial(t, 0.31938153f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
    const Float below = x < 0.0f ? tail : 1.0f - tail;
    if (!grads) return store(out + index, x * below, count...);
    __builtin_prefetch(grads + index + 1024, 0, 2);
    store(out + index, floats(grads + index, count...) * (below + x * density), count...);
  });
}

}  // namespace clk::CLK_ISA
