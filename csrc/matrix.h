// The packed form of a weight matrix, the same on every target.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tierline {

// The logical vector width. Panels and reductions use it whatever the hardware's width is.
constexpr int kLanes = 16;

enum class Dtype { kFloat32, kFloat16, kBfloat16 };

// Stored as [panel][input][lane], where a panel is kLanes outputs and the last is padded with
// zeros. A bfloat16 panel keeps outputs i and i + 8 in one 32-bit word, so that a shift and a mask
// widen it.
struct Matrix {
  const std::byte* data;
  Dtype dtype;
  int outputs;
  int inputs;
};

namespace {  // Kernels include this file, so its functions may not have external linkage.

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }
constexpr size_t element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

constexpr size_t panel_bytes(const Matrix& matrix) {
  return element_bytes(matrix.dtype) * kLanes * matrix.inputs;
}

constexpr size_t matrix_bytes(const Matrix& matrix) {
  return panel_bytes(matrix) * ceil_div(matrix.outputs, kLanes);
}

// Where in its panel row an output is kept.
constexpr int lane_slot(Dtype dtype, int lane) {
  return dtype == Dtype::kBfloat16 ? lane % 8 * 2 + lane / 8 : lane;
}

}  // namespace
}  // namespace tierline
