// Where a linear layer finds a row, and what it does with the row's products.
#pragma once

#include "kernels/table.h"
#include "kernels/vector_math.h"

namespace tierline {
namespace {

// Rows count from the call's first.
inline const float* input_row(const LinearCall& call, int row) {
  row += call.first_row;
  return call.input.data + (call.input_rows ? call.input_rows[row] : row) * call.input.stride;
}

inline void finish_row(const LinearCall& call, const float* sums, int row) {
  float* output = call.output.data + (call.first_row + row) * call.output.stride;
  const auto product = [&](int panel) {
    const Vec sum = load(sums + panel * kLanes);
    return call.bias ? sum + load(call.bias + (call.first_panel + panel) * kLanes) : sum;
  };
  if (call.epilogue == Epilogue::kGate) {
    for (int p = 0; p < call.panel_count; p += 2) {
      const Vec gate = product(p);
      const Vec silu = gate / (splat(1) + exp(splat(0) - gate));
      store(output + (call.first_panel + p) / 2 * kLanes, silu * product(p + 1));
    }
    return;
  }
  const Vec scale = splat(call.scale);
  for (int p = 0; p < call.panel_count; ++p) {
    float* to = output + (call.first_panel + p) * kLanes;
    store(to, call.epilogue == Epilogue::kResidual ? fma(product(p), scale, load(to))
                                                   : product(p) * scale);
  }
}

}  // namespace
}  // namespace tierline
