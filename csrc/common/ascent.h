// The element maths of fisher_ascent_.
#pragma once

#include <float.h>

#include "philox.h"
#include "table.h"

namespace clk {

enum AscentOperand { kParam, kGrad, kFisher, kSaved, kAscentOperands };

// One tensor's coefficients.
struct AscentStep {
  float drift;  // multiplies the gradient
  float noise;  // multiplies the normal number
  float damping;
  bool normalized;
};

CLK_INLINE AscentStep plain_step(float lr, float damping, float temperature) {
  return {lr, sqrtf(2.0f * fabsf(lr) * temperature), damping, false};
}

CLK_INLINE AscentStep normalized_step(float lr, float damping, float temperature, float param_norm,
                                      float grad_norm) {
  if (grad_norm == 0.0f) return {0.0f, 0.0f, damping, true};
  return {lr * (param_norm / grad_norm), lr * sqrtf(temperature), damping, true};
}

template <class Float>
CLK_INLINE Float ascend(const AscentStep& step, Float param, Float grad, Float fisher) {
  return param + step.drift * grad / (fisher + step.damping);
}

template <class L, class Float>
CLK_INLINE Float ascend(const AscentStep& step, Float param, Float grad, Float fisher,
                        Float normal) {
  const Float root = L::rsqrt(fisher + step.damping);
  const Float noise = step.noise * normal;
  return param + root * (step.drift * grad * root + (step.normalized ? noise * root : noise));
}

}  // namespace clk
