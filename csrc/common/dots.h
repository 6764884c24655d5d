// The operands of the dot products and of the scaled add.
#pragma once

#include "table.h"

namespace clk {

// A tile has `Side` left lists and then `Side` right ones. An absent list counts as zeros.
template <int Side>
struct Dots {
  double sum[Side][Side];

  CLK_INLINE Dots operator+(Dots other) const {
    for (int i = 0; i < Side; ++i)
      for (int j = 0; j < Side; ++j) other.sum[i][j] += sum[i][j];
    return other;
  }
};

// Eight operands still fit in a table that travels as a kernel argument.
constexpr int kGramSide = 4;

enum AddOperand { kSum, kAddend, kAddOperands };

}  // namespace clk
