// Products of integers with NEON, by the dot product instructions where they are enabled.
// scalar_dot.h defines the operations.
#pragma once

#include "matrix.h"
#include "simd/neon.h"

namespace tierline {
namespace {

constexpr int kDotRows = 4, kDotAccumulators = 4, kDotUnrolling = 2;

struct Quads {
  int8x16_t part[4];
};

inline int32x4_t add_quads(int32x4_t sums, int8x16_t weights, int8x16_t inputs) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sums, weights, inputs);
#else
  // Two products fit 16 bits, since no input is -128.
  const int16x8_t first = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
  return vpadalq_s16(sums, vpaddq_s16(first, vmull_high_s8(weights, inputs)));
#endif
}

// Both operands are signed here, so int8 codes lose their offset as they are loaded.
template <Dtype kDtype>
struct Dot {
  static constexpr bool kBytes = kDtype != Dtype::kInt4;

  static Quads load(const std::byte* from, int half) {
    Quads quads;
    for (int i = 0; i < 4; ++i) {
      const uint8x16_t bytes = vld1q_u8(reinterpret_cast<const uint8_t*>(from) + 16 * i);
      const uint8x16_t nibbles = half ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
      quads.part[i] = vreinterpretq_s8_u8(kBytes ? veorq_u8(bytes, vdupq_n_u8(128)) : nibbles);
    }
    return quads;
  }

  void open(float start) {
    for (int32x4_t& sum : sums) sum = vreinterpretq_s32_f32(vdupq_n_f32(kBytes ? kRounder : start));
  }
  void add(const Quads& weights, const int8_t* inputs) {
    int32_t four;
    __builtin_memcpy(&four, inputs, sizeof four);
    const int8x16_t x = vreinterpretq_s8_s32(vdupq_n_s32(four));
    for (int i = 0; i < 4; ++i) sums[i] = add_quads(sums[i], weights.part[i], x);
  }
  Vec close(float) const {
    return each_part([&](int i) { return vreinterpretq_f32_s32(sums[i]); });
  }

  int32x4_t sums[4];
};

using Bytes = uint32x4_t;

inline Bytes look_up(const uint8_t* table, Bytes indices) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}

constexpr int kWordAccumulators = 6;

// Eight lanes in each part, with the first codes of their pairs apart from the second ones.
struct Pairs {
  int16x8x2_t part[2];
};

inline Pairs load_pairs(const std::byte* from) {
  const auto* words = reinterpret_cast<const int16_t*>(from);
  return {{vld2q_s16(words), vld2q_s16(words + kLanes)}};
}

inline void store_pairs(std::byte* to, const Pairs& pairs) {
  for (int i = 0; i < 2; ++i) vst2q_s16(reinterpret_cast<int16_t*>(to) + i * kLanes, pairs.part[i]);
}

inline Pairs widen_to_pairs(const std::byte* firsts, const std::byte* seconds) {
  const auto widen = [](const std::byte* from) {
    return vmovl_s8(vld1_s8(reinterpret_cast<const int8_t*>(from)));
  };
  return {{{{widen(firsts), widen(seconds)}}, {{widen(firsts + 8), widen(seconds + 8)}}}};
}

struct WordDot {
  void add(const Pairs& weights, const int16_t* inputs) {
    uint32_t both;
    __builtin_memcpy(&both, inputs, sizeof both);
    const int16x4_t x = vreinterpret_s16_u32(vdup_n_u32(both));
    for (int i = 0; i < 2; ++i) {
      const int16x8_t first = weights.part[i].val[0], second = weights.part[i].val[1];
      int32x4_t &low = sums[2 * i], &high = sums[2 * i + 1];
      low = vmlal_lane_s16(low, vget_low_s16(first), x, 0);
      low = vmlal_lane_s16(low, vget_low_s16(second), x, 1);
      high = vmlal_high_lane_s16(vmlal_high_lane_s16(high, first, x, 0), second, x, 1);
    }
  }
  Vec close() const {
    return each_part([&](int i) { return vcvtq_f32_s32(sums[i]); });
  }

  int32x4_t sums[4] = {};
};

}  // namespace
}  // namespace tierline
