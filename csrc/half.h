// Conversions between float and the narrower formats, rounding to nearest even.
#pragma once

#include <cstdint>

namespace tierline {
namespace {  // Kernels include this file, so nothing in it may have external linkage.

inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline float widen_bf16(uint16_t half) { return float_of(uint32_t{half} << 16); }

inline uint16_t narrow_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if (value != value) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float widen_f16(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16;
  const uint32_t magnitude = half & 0x7fffu;
  if (magnitude >= 0x7c00) return float_of(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x0400) return float_of(sign | ((magnitude << 13) + (112u << 23)));
  return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24f));
}

inline uint16_t narrow_f16(float value) {
  const uint32_t sign = bits_of(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_of(value) & 0x7fffffff;
  uint32_t half;
  if (magnitude > 0x7f800000) {
    half = 0x7e00;
  } else if (magnitude >= bits_of(65520.0f)) {
    half = 0x7c00;
  } else if (magnitude >= bits_of(0x1p-14f)) {
    half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  } else {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    half = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
  }
  return static_cast<uint16_t>(sign | half);
}

// kFloat8Share of the value. The code for NaN gives a number.
inline float widen_f8(uint8_t byte) { return widen_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7); }

// It saturates at the largest value.
inline uint8_t narrow_f8(float value) {
  const uint32_t bits = bits_of(value) & 0x7fffffff, largest = bits_of(448.0f);
  const uint32_t magnitude = bits < largest ? bits : largest;
  const uint32_t normal = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0x1p14f) - bits_of(0x1p14f);
  return static_cast<uint8_t>((bits_of(value) >> 24 & 0x80) |
                              (magnitude < bits_of(0x1p-6f) ? subnormal : normal));
}

}  // namespace
}  // namespace tierline
