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
inline Vec load_f8(const uint8_t* from) {
  return each_part([&](int i) {
    const int16x8_t words = vshll_n_s8(vreinterpret_s8_u8(vld1_u8(from + i / 2 * 8)), 7);
    const int16x8_t halves = vandq_s16(words, vdupq_n_s16(~0x4000));
    return vcvt_f32_f16(vreinterpret_f16_s16(i % 2 ? vget_high_s16(halves) : vget_low_s16(halves)));
  });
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
inline Vec where_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return each_part([&](int i) {
    return vbslq_f32(vcltq_f32(a.part[i], b.part[i]), then.part[i], otherwise.part[i]);
  });
}
template <int kDistance>
inline Vec swap_lanes(Vec a) {
  return each_part([&](int i) {
    if (kDistance >= 4) return a.part[i ^ kDistance / 4];
    return kDistance == 2 ? vextq_f32(a.part[i], a.part[i], 2) : vrev64q_f32(a.part[i]);
  });
}

inline Vec load_i8(const int8_t* from) {
  const int16x8_t words[] = {vmovl_s8(vld1_s8(from)), vmovl_s8(vld1_s8(from + 8))};
  return each_part([&](int i) {
    return vcvtq_f32_s32(i % 2 ? vmovl_high_s16(words[i / 2])
                               : vmovl_s16(vget_low_s16(words[i / 2])));
  });
}
inline void store_low_bits(int8_t* to, Vec a) {
  const auto evens = [&](int i) {
    return vuzp1q_s8(vreinterpretq_s8_f32(a.part[i]), vreinterpretq_s8_f32(a.part[i + 1]));
  };
  vst1q_s8(to, vuzp1q_s8(evens(0), evens(2)));
}
inline void store_low_bits(int16_t* to, Vec a) {
  for (int i = 0; i < 4; i += 2) {
    vst1q_s16(to + 4 * i,
              vuzp1q_s16(vreinterpretq_s16_f32(a.part[i]), vreinterpretq_s16_f32(a.part[i + 1])));
  }
}

}  // namespace
}  // namespace tierline
