// The operands of the quadratic penalty, weight * sum(F * (param - anchor)^2).
#pragma once

#include "table.h"

namespace clk {

// The gradient is absent where only the value is wanted.
enum PenaltyOperand { kWeights, kAnchor, kCurvature, kGradient, kPenaltyOperands };

}  // namespace clk
