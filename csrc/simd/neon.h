// 64-bit Arm NEON. scalar.h defines the operations.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace tierline {
namespace {

constexpr int kAccumulators = 6;

struct Vec {
  float32x4_t part[4];
};

template <class Function>
inline Vec each_part(Function function) {
  return {{function(0), function(1), function(2), function(3)}};
}

inline Vec splat(float value) {
  return each_part([&](int) { return vdupq_n_f32(value); });
}
inline Vec load(const float* from) {
  return each_part([&](int i) { return vld1q_f32(from + 4 * i); });
}
inline Vec load_f16(const uint16_t* from) {
  return each_part(
      [&](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + 4 * i))); });
}
inline Vec load_bf16(const uint16_t* from) {
  const uint16x8_t zero = vdupq_n_u16(0), first = vld1q_u16(from), second = vld1q_u16(from + 8);
  return {{vreinterpretq_f32_u16(vtrn1q_u16(zero, first)),
           vreinterpretq_f32_u16(vtrn1q_u16(zero, second)),
           vreinterpretq_f32_u16(vtrn2q_u16(zero, first)),
           vreinterpretq_f32_u16(vtrn2q_u16(zero, second))}};
}
inline void store(float* to, Vec a) {
  for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, a.part[i]);
}
inline void store_f16(uint16_t* to, Vec a) {
  for (int i = 0; i < 4; ++i) vst1_u16(to + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.part[i])));
}

inline Vec operator+(Vec a, Vec b) {
  return each_part([&](int i) { return vaddq_f32(a.part[i], b.part[i]); });
}
inline Vec operator-(Vec a, Vec b) {
  return each_part([&](int i) { return vsubq_f32(a.part[i], b.part[i]); });
}
inline Vec operator*(Vec a, Vec b) {
  return each_part([&](int i) { return vmulq_f32(a.part[i], b.part[i]); });
}
inline Vec operator/(Vec a, Vec b) {
  return each_part([&](int i) { return vdivq_f32(a.part[i], b.part[i]); });
}
inline Vec fma(Vec a, Vec b, Vec c) {
  return each_part([&](int i) { return vfmaq_f32(c.part[i], a.part[i], b.part[i]); });
}
// Compare and select: Arm's own maximum and minimum treat NaN and signed zeros differently.
inline Vec max(Vec a, Vec b) {
  return each_part(
      [&](int i) { return vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]); });
}
inline Vec min(Vec a, Vec b) {
  return each_part(
      [&](int i) { return vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]); });
}
inline Vec zero_where_less(Vec a, Vec b, Vec value) {
  return each_part([&](int i) {
    return vbslq_f32(vcltq_f32(a.part[i], b.part[i]), vdupq_n_f32(0), value.part[i]);
  });
}
inline Vec low_bits_as_exponent(Vec a) {
  return each_part([&](int i) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.part[i]), 23));
  });
}

}  // namespace
}  // namespace tierline
