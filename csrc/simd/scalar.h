// The reference target. It defines what each vector operation means; the others must give its bits.
#pragma once

#include "half.h"
#include "matrix.h"

namespace tierline {
namespace {

// How many vectors a tile may keep as running sums.
constexpr int kAccumulators = 1;

struct Vec {
  float lane[kLanes];
};

template <class Function>
inline Vec each_lane(Function function) {
  Vec result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = function(i);
  return result;
}

inline Vec splat(float value) {
  return each_lane([&](int) { return value; });
}
inline Vec load(const float* from) {
  return each_lane([&](int i) { return from[i]; });
}
inline Vec load_f16(const uint16_t* from) {
  return each_lane([&](int i) { return widen_f16(from[i]); });
}
inline Vec load_bf16(const uint16_t* from) {
  return each_lane([&](int i) { return widen_bf16(from[lane_slot(Dtype::kBfloat16, i)]); });
}
inline Vec load_f8(const uint8_t* from) {
  return each_lane([&](int i) { return widen_f8(from[i]); });
}
inline void store(float* to, Vec a) {
  for (int i = 0; i < kLanes; ++i) to[i] = a.lane[i];
}
inline void store_f16(uint16_t* to, Vec a) {
  for (int i = 0; i < kLanes; ++i) to[i] = narrow_f16(a.lane[i]);
}

inline Vec operator+(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline Vec operator-(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline Vec operator*(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline Vec operator/(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] / b.lane[i]; });
}
// a * b + c, rounded once.
inline Vec fma(Vec a, Vec b, Vec c) {
  return each_lane([&](int i) { return __builtin_fmaf(a.lane[i], b.lane[i], c.lane[i]); });
}
// Both give b where the two are equal or either is NaN.
inline Vec max(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Vec min(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Vec zero_where_less(Vec a, Vec b, Vec value) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? 0.0f : value.lane[i]; });
}
inline Vec low_bits_as_exponent(Vec a) {
  return each_lane([&](int i) { return float_of(bits_of(a.lane[i]) << 23); });
}
inline Vec where_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return each_lane([&](int i) { return (a.lane[i] < b.lane[i] ? then : otherwise).lane[i]; });
}
template <int kDistance>
inline Vec swap_lanes(Vec a) {
  return each_lane([&](int i) { return a.lane[i ^ kDistance]; });
}

inline Vec load_i8(const int8_t* from) {
  return each_lane([&](int i) { return from[i]; });
}
// The lowest 8 or 16 of each lane's bits.
inline void store_low_bits(int8_t* to, Vec a) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(bits_of(a.lane[i]));
}
inline void store_low_bits(int16_t* to, Vec a) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int16_t>(bits_of(a.lane[i]));
}

}  // namespace
}  // namespace tierline
