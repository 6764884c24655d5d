// What the .cu files offer to module.cpp. Nothing here needs the CUDA headers.
#pragma once

#include <string>

#include "../common/batch.h"
#include "../common/lists.h"
#include "../common/reservoir.h"

namespace clk {

// Where a kernel runs and how its work is cut: device, stream, threads a block, chunk size.
using Launch = std::tuple<int, uintptr_t, int, int32_t>;

// The address of an fp32 value on the device, or 0 and the value itself.
using ScalarArgument = std::pair<uintptr_t, float>;

// `norms` is 0, or the address of [2, tensors] fp32 norms: the parameters', then the gradients'.
void fisher_ascent(const Lists& lists, ScalarArgument lr, ScalarArgument damping,
                   ScalarArgument temperature, uintptr_t rng, uintptr_t norms, const Launch& launch);

void accumulate_squares(const Lists& lists, int64_t rows, const Launch& launch);

// `partials` has room for an fp32 sum from each thread. `adds` to the gradient, or overwrites it.
void quadratic_penalty(const Lists& lists, ScalarArgument weight, bool adds, uintptr_t partials,
                       const Launch& launch);

// Of two lists, or of a tile of them. `partials` has room for the `Dots` of each thread.
void dots(const Lists& lists, uintptr_t partials, const Launch& launch);

void multi_add(const Lists& lists, ScalarArgument alpha, const Launch& launch);

void assemble_batch(const std::vector<SourceArgument>& sources, const AssemblyArgument& argument,
                    const Launch& launch);

// Each `workspace` has room for `count` int64.
void reservoir_update(const ColumnArguments& columns, int64_t count, int64_t capacity,
                      uintptr_t state, uintptr_t workspace, const Launch& launch);
void reservoir_draw(uintptr_t rows, int64_t count, int64_t capacity, uintptr_t state,
                    uintptr_t workspace, const Launch& launch);

// Empty where this build can run on the device; else what the driver says.
std::string unusable_because(int device);

}  // namespace clk
