// The types in which numbers are stored.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tierline {

// The logical vector width. Panels and reductions use it whatever the hardware's width is.
constexpr int kLanes = 16;
constexpr int kLineBytes = 64;

enum class Dtype {
  kFloat32,
  kFloat16,
  kBfloat16,
  kInt8,
  kInt4,
  kInt16,
  kFloat8,  // E4M3
  kPower,   // a signed byte n that stands for 2^n
  kCoded,   // a checkpoint's own integer codes; see coding.h
};

// Kernels widen a float8 to this share of its value, which takes only a shift to a float16.
constexpr float kFloat8Share = 0x1p-8f;

namespace {  // Kernels include this file, so its functions may not have external linkage.

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// Whether it is multiplied in integers.
constexpr bool is_quantized(Dtype dtype) {
  return dtype == Dtype::kInt8 || dtype == Dtype::kInt4 || dtype == Dtype::kInt16 ||
         dtype == Dtype::kCoded;
}

// Of the types that the cache and checkpoints have.
constexpr size_t element_bytes(Dtype dtype) {
  if (dtype == Dtype::kInt8 || dtype == Dtype::kFloat8 || dtype == Dtype::kPower) return 1;
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

// Where in its panel row an output is kept.
constexpr int lane_slot(Dtype dtype, int lane) {
  return dtype == Dtype::kBfloat16 ? lane % 8 * 2 + lane / 8 : lane;
}

}  // namespace
}  // namespace tierline
