// Kernels that work along one row.
#pragma once

#include "kernels/vector_math.h"

namespace tierline {
namespace {

void rms_norm(const float* input, const float* weight, float epsilon, int count, float* output) {
  Vec squares = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_up_to(input + i, count - i, 0);
    squares = fma(x, x, squares);
  }
  const float mean = sum_lanes(squares) / static_cast<float>(count);
  const Vec factor = splat(1.0f / __builtin_sqrtf(mean + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_up_to(output + i, left,
                load_up_to(input + i, left, 0) * factor * load_up_to(weight + i, left, 0));
  }
}

void narrow(const float* input, int count, uint16_t* output) {
  constexpr float kLargest = 65504.0f;
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_up_to(input + i, count - i, 0);
    const Vec bounded = max(splat(-kLargest), min(splat(kLargest), x));
    if (count - i >= kLanes) {
      store_f16(output + i, bounded);
    } else {
      uint16_t tail[kLanes];
      store_f16(tail, bounded);
      __builtin_memcpy(output + i, tail, (count - i) * sizeof(uint16_t));
    }
  }
}

float maximum(const float* input, int count) {
  Vec largest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    largest = max(load_up_to(input + i, count - i, -kInfinity), largest);
  }
  return max_lane(largest);
}

float exponentiate(const float* input, float shift, float scale, int count, float* output) {
  Vec sums = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_up_to(input + i, count - i, -kInfinity);
    const Vec terms = exp((x - splat(shift)) * splat(scale));
    store_up_to(output + i, count - i, terms);
    sums = sums + terms;
  }
  return sum_lanes(sums);
}

}  // namespace
}  // namespace tierline
