// The operands of accumulate_squares_. An entry's size is its total's; its values hold `rows` of that.
#pragma once

#include "table.h"

namespace clk {

enum SquaresOperand { kTotal, kValues, kSquaresOperands };

}  // namespace clk
