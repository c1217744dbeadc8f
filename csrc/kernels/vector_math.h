// Partial vectors, reductions and exp, built on the target's operations.
#pragma once

#include TIERLINE_SIMD_HEADER
#include "matrix.h"

namespace tierline {
namespace {

constexpr float kInfinity = __builtin_inff();

// In place of a largest magnitude of 0, which would be divided by.
constexpr float kTiny = 0x1p-100f;

inline Vec magnitude(Vec a) { return max(splat(0) - a, a); }

// In place of std::min, whose one shared instance could be compiled for a wider target.
constexpr int smaller(int a, int b) { return a < b ? a : b; }

// The first `count` floats, or a whole vector if there are enough; other lanes hold `fill`.
inline Vec load_up_to(const float* from, int count, float fill) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

inline void store_up_to(float* to, int count, Vec a) {
  if (count >= kLanes) [[likely]]
    return store(to, a);
  float lanes[kLanes];
  store(lanes, a);
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = lanes[i];
  }
}

// The low bits of the first `count` lanes, or of them all if that is more.
template <class Code>
inline void store_codes(Code* to, int count, Vec a) {
  if (count >= kLanes) [[likely]]
    return store_low_bits(to, a);
  Code codes[kLanes];
  store_low_bits(codes, a);
  __builtin_memcpy(to, codes, count * sizeof(Code));
}

// Combines the lanes in one fixed tree.
template <class Combine>
inline Vec reduce(Vec a, Combine combine) {
  a = combine(a, swap_lanes<8>(a));
  a = combine(a, swap_lanes<4>(a));
  a = combine(a, swap_lanes<2>(a));
  return combine(a, swap_lanes<1>(a));
}

// -1 in the lanes whose number has this bit, and 1 in the others.
template <int kBit>
inline Vec signs_by_bit() {
  constexpr auto sign = [](int lane) { return lane & kBit ? -1.0f : 1.0f; };
  static constexpr float kSigns[] = {sign(0),  sign(1),  sign(2),  sign(3), sign(4),  sign(5),
                                     sign(6),  sign(7),  sign(8),  sign(9), sign(10), sign(11),
                                     sign(12), sign(13), sign(14), sign(15)};
  return load(kSigns);
}

// Reduces kCount vectors at once, in half the operations. Lane i of the result is for vectors[i].
template <int kCount, int kDistance = 1, class Combine>
[[gnu::always_inline]] inline Vec reduce_each(const Vec* vectors, Combine combine, int first = 0) {
  if constexpr (kDistance == kLanes) {
    return vectors[first];
  } else {
    const Vec a = reduce_each<kCount, 2 * kDistance>(vectors, combine, first);
    if (first + kDistance >= kCount) return combine(a, swap_lanes<kDistance>(a));
    const Vec b = reduce_each<kCount, 2 * kDistance>(vectors, combine, first + kDistance);
    const Vec signs = signs_by_bit<kDistance>();
    const Vec kept = where_less(signs, splat(0), b, a), other = where_less(signs, splat(0), a, b);
    return combine(kept, swap_lanes<kDistance>(other));
  }
}

// Swaps the lanes of a square of kLanes vectors with their places in it.
template <int kDistance = kLanes / 2>
inline void transpose(Vec* square) {
  const Vec signs = signs_by_bit<kDistance>();
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Vec low = square[i], high = square[i + kDistance];
    square[i] = where_less(signs, splat(0), swap_lanes<kDistance>(high), low);
    square[i + kDistance] = where_less(signs, splat(0), high, swap_lanes<kDistance>(low));
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

inline float first_lane(Vec a) {
  float lanes[kLanes];
  store(lanes, a);
  return lanes[0];
}

inline float sum_lanes(Vec a) {
  return first_lane(reduce(a, [](Vec x, Vec y) { return x + y; }));
}

inline float max_lane(Vec a) {
  return first_lane(reduce(a, [](Vec x, Vec y) { return max(x, y); }));
}

// e^x to about two units in the last place. It is 0 below e^-64 and stops growing at e^64, which
// keeps slow subnormal numbers out of the products that follow. NaN stays NaN.
inline Vec exp(Vec x) {
  constexpr float kLimit = 64.0f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kBiasedRounder = kRounder + 127.0f;  // adds the exponent's bias as well
  x = min(splat(kLimit), x);
  const Vec biased = fma(x, splat(kLog2E), splat(kBiasedRounder));
  const Vec power = biased - splat(kBiasedRounder);
  const Vec rest = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), x));
  Vec series = fma(splat(1.0f / 720), rest, splat(1.0f / 120));
  series = fma(series, rest, splat(1.0f / 24));
  series = fma(series, rest, splat(1.0f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.0f));
  series = fma(series, rest, splat(1.0f));
  return zero_where_less(x, splat(-kLimit), series * low_bits_as_exponent(biased));
}

}  // namespace
}  // namespace tierline
