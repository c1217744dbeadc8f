// Rounds an input row to bytes for a checkpoint's integer codes. Those were not rotated, so neither
// are the inputs, and their groups are short instead.
#pragma once

#include "kernels/tiling.h"

namespace tierline {
namespace {

// kLanes groups of kVectors vectors each, of which only `groups` are stored.
template <int kVectors>
inline void round_groups(const float* input, int groups, int8_t* bytes, float* facts, int stride) {
  Vec reduced[kLanes];
  for (int group = 0; group < kLanes; ++group) {
    reduced[group] = splat(kTiny);
    for (int i = 0; i < kVectors; ++i) {
      reduced[group] =
          max(magnitude(load(input + (group * kVectors + i) * kLanes)), reduced[group]);
    }
  }
  const Vec limit = reduce_each<kLanes>(reduced, [](Vec a, Vec b) { return max(a, b); });
  float inverses[kLanes];
  store(inverses, splat(127) / limit);
  for (int group = 0, at = 0; group < groups; ++group) {
    reduced[group] = splat(0);
    for (int i = 0; i < kVectors; ++i, at += kLanes) {
      const Vec code = fma(load(input + at), splat(inverses[group]), splat(kRounder));
      store_low_bits(bytes + at, code);
      reduced[group] = reduced[group] + (code - splat(kRounder));
    }
  }
  const Vec sums = reduce_each<kLanes>(reduced, [](Vec a, Vec b) { return a + b; });
  // A value that is not finite has reached its sum, and goes on to the scale.
  const Vec scales = fma(sums, splat(0), limit * splat(1.0f / 127));
  store(facts + kInputScale * stride, scales);
  store(facts + kInputSum * stride, sums * scales);
  store(facts + kNibbleStart * stride, fma(sums, splat(-8), splat(kRounder)));
  store(facts + kByteStart * stride, fma(sums, splat(-128), splat(kRounder)));
}

inline void quantize_coded_input(const Matrix& weight, const float* input, float* output) {
  const int count = weight.inputs, size = weight.coding->group, at_once = kLanes * size;
  const int32_t* const order = weight.coding->order;
  float* facts = output + coded_floats(count);
  for (int first = 0; first < count; first += at_once, facts += kLanes) {
    const int left = smaller(at_once, count - first);
    const float* from = input + first;
    float gathered[kLanes * kCodedUnit];
    if (order || left < at_once) {
      for (int i = 0; i < left; ++i) gathered[i] = order ? input[order[first + i]] : from[i];
      for (int i = left; i < at_once; ++i) gathered[i] = 0;
      from = gathered;
    }
    (size == kLanes ? round_groups<1> : round_groups<2>)(from, round_up(left, kCodedUnit) / size,
                                                         reinterpret_cast<int8_t*>(output) + first,
                                                         facts, fact_floats(count, size));
  }
}

}  // namespace
}  // namespace tierline
