// Kernels that work along one row.
#pragma once

#include "half.h"
#include "kernels/activation.h"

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

void turn_pairs(float* head, const float* turns, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec x = load_up_to(head + i, left, 0), y = load_up_to(head + half + i, left, 0);
    const Vec cosine = load_up_to(turns + i, left, 0), sine = load_up_to(turns + half + i, left, 0);
    store_up_to(head + i, left, x * cosine - y * sine);
    store_up_to(head + half + i, left, y * cosine + x * sine);
  }
}

void scale_row(const float* input, float factor, int count, float* output) {
  for (int i = 0; i < count; i += kLanes) {
    store_up_to(output + i, count - i, load_up_to(input + i, count - i, 0) * splat(factor));
  }
}

void add_scaled(const float* input, float factor, int count, float* output) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec term = load_up_to(input + i, count - i, 0) * splat(factor);
    store_up_to(output + i, count - i, load_up_to(output + i, count - i, 0) + term);
  }
}

void narrow_to_f8(const float* input, float factor, int count, uint8_t* output) {
  for (int i = 0; i < count; ++i) output[i] = narrow_f8(input[i] * factor);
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

int find_maximum(const float* input, int count) {
  // `starts` counts vectors, which a float holds exactly for any vocabulary.
  Vec largest = splat(-kInfinity), starts = splat(0), start = splat(0), poison = splat(0);
  for (int i = 0; i < count; i += kLanes, start = start + splat(1)) {
    const Vec x = load_up_to(input + i, count - i, -kInfinity);
    starts = where_less(largest, x, start, starts);
    largest = max(x, largest);
    poison = fma(max(splat(0), x), splat(0), poison);
  }
  const float best = max_lane(largest);
  if (sum_lanes(poison) != 0 || best == -kInfinity) return -1;
  float lane_largest[kLanes], lane_starts[kLanes];
  store(lane_largest, largest);
  store(lane_starts, starts);
  int first = count;
  for (int i = 0; i < kLanes; ++i) {
    if (lane_largest[i] == best)
      first = smaller(first, static_cast<int>(lane_starts[i]) * kLanes + i);
  }
  return first;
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

void activate(const float* input, const Activation& activation, const float* factors, int count,
              float* output) {
  with_curve(activation, [=](auto curve) {
    for (int i = 0; i < count; i += kLanes) {
      const Vec y = curve(load_up_to(input + i, count - i, 0));
      store_up_to(output + i, count - i, factors ? y * load_up_to(factors + i, count - i, 0) : y);
    }
  });
}

}  // namespace
}  // namespace tierline
