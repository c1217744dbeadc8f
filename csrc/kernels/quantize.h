// Turns inputs, weights and cached heads into small integers. A row's result depends on it alone.
#pragma once

#include "kernels/coded_input.h"
#include "kernels/words.h"

namespace tierline {
namespace {

constexpr int kRunVectors = kRun / kLanes;

inline Vec rounded(Vec a) { return a + splat(kRounder) - splat(kRounder); }

// The Hadamard transform from one vector to another, lane by lane.
template <int kCount>
inline void mix_vectors(Vec* vectors) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kHalf > 1) {
    mix_vectors<kHalf>(vectors);
    mix_vectors<kHalf>(vectors + kHalf);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kHalf; ++i) {
    const Vec a = vectors[i], b = vectors[i + kHalf];
    vectors[i] = a + b;
    vectors[i + kHalf] = a - b;
  }
}

// The same within a vector.
template <int kDistance = 1>
inline Vec mix_lanes(Vec a) {
  a = fma(a, signs_by_bit<kDistance>(), swap_lanes<kDistance>(a));
  if constexpr (2 * kDistance < kLanes) return mix_lanes<2 * kDistance>(a);
  return a;
}

// The transform of a run, which is 8 times as long as the run.
[[gnu::always_inline]] inline void load_mixed(const float* from, Vec* run) {
#pragma GCC unroll 4
  for (int i = 0; i < kRunVectors; ++i) run[i] = mix_lanes(load(from + i * kLanes));
  mix_vectors<kRunVectors>(run);
}

void rotate(float* row, int count) {
  for (; count >= kRun; count -= kRun, row += kRun) {
    Vec run[kRunVectors];
    load_mixed(row, run);
    for (int i = 0; i < kRunVectors; ++i) store(row + i * kLanes, run[i] * splat(0.125f));
  }
}

constexpr int kRunsAtOnce = kLanes / 2;

// Each stage goes over many runs, since one run alone is a long chain of dependent operations.
inline void quantize_runs(const float* input, int count, int8_t* bytes, float* facts) {
  const int runs = ceil_div(count, kRun);
  Vec mixed[kRunsAtOnce][kRunVectors], largest[kRunsAtOnce], sums[2 * kRunsAtOnce];
  for (int run = runs; run < kRunsAtOnce; ++run)
    largest[run] = sums[2 * run] = sums[2 * run + 1] = splat(0);
  for (int run = 0; run < runs; ++run, input += kRun, count -= kRun) {
    float padded[kRun];
    for (int i = 0; count < kRun && i < kRun; ++i) padded[i] = i < count ? input[i] : 0;
    Vec x[kRunVectors];
    load_mixed(count < kRun ? padded : input, x);
    // Neighbours' sums must fit a byte too, so that two products always fit 16 bits. A value that
    // is not finite has spread to every lane by now, so it reaches the scale.
    Vec high = splat(0), low = splat(0);
#pragma GCC unroll 4
    for (int i = 0; i < kRunVectors; ++i) {
      const Vec pair = x[i] + swap_lanes<1>(x[i]);
      high = max(high, max(pair, x[i]));
      low = min(low, min(pair, x[i]));
      mixed[run][i] = x[i];
    }
    largest[run] = max(high, splat(0) - low);
  }
  float scales[kLanes], inverses[kLanes], totals[kLanes];
  const Vec limit =
      max(splat(kTiny), reduce_each<kRunsAtOnce>(largest, [](Vec a, Vec b) { return max(a, b); }));
  store(inverses, splat(127) / limit);
  store(scales, limit * splat(1.0f / (127 * kRun)));  // undoes both sides' transforms too
  for (int run = 0; run < runs; ++run) {
    Vec levels[kRunVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kRunVectors; ++i, bytes += kLanes) {
      const Vec code = fma(mixed[run][i], splat(inverses[run]), splat(kRounder));
      store_low_bits(bytes, code);
      levels[i] = code - splat(kRounder);
    }
    sums[2 * run] = levels[0] + levels[1];
    sums[2 * run + 1] = levels[2] + levels[3];
  }
  store(totals, reduce_each<2 * kRunsAtOnce>(sums, [](Vec a, Vec b) { return a + b; }));
  for (int run = 0; run < runs; ++run, facts += kRunFacts) {
    const float first = totals[2 * run], second = totals[2 * run + 1];
    facts[0] = scales[run];
    facts[1] = kRounder - code_offset(Dtype::kInt8) * (first + second);
    facts[2] = kRounder - code_offset(Dtype::kInt4) * first;
    facts[3] = kRounder - code_offset(Dtype::kInt4) * second;
  }
}

void quantize_input(const Matrix& weight, const float* input, float* output) {
  const int count = weight.inputs;
  if (weight.dtype == Dtype::kInt16) return quantize_word_input(input, count, output);
  if (weight.dtype == Dtype::kCoded) return quantize_coded_input(weight, input, output);
  float* facts = output + round_up(count, kRun) / 4;
  for (int first = 0; first < count; first += kRunsAtOnce * kRun) {
    quantize_runs(input + first, smaller(kRunsAtOnce * kRun, count - first),
                  reinterpret_cast<int8_t*>(output) + first, facts + first / kRun * kRunFacts);
  }
}

// Sends the largest magnitude to kLevel.
template <class Code, int kLevel>
float quantize_head(const float* input, int count, Code* output) {
  Vec largest = splat(kTiny), poison = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_up_to(input + i, count - i, 0);
    largest = max(magnitude(x), largest);
    poison = fma(x, splat(0), poison);
  }
  const float limit = max_lane(largest);
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_up_to(input + i, count - i, 0);
    store_codes(output + i, count - i, fma(x, splat(kLevel / limit), splat(kRounder)));
  }
  return limit / kLevel + sum_lanes(poison);
}

template <Dtype kDtype>
inline Vec nearest_level(Vec weight, Vec inverse_scale) {
  constexpr float kOffset = code_offset(kDtype);
  return rounded(min(max(weight * inverse_scale, splat(-kOffset)), splat(kOffset - 1)));
}

// Each lane's scale for a group. There is one more level below zero than above, so the scale takes
// the sign that sends the largest weight there. Sixteen levels are few enough that a search pays.
template <Dtype kDtype>
inline Vec choose_scale(const Vec* weights) {
  constexpr int kSize = group_size(kDtype);
  Vec high = splat(kTiny), low = splat(0);
  for (int k = 0; k < kSize; ++k) high = max(high, weights[k]), low = min(low, weights[k]);
  const Vec extreme = where_less(high, splat(0) - low, low, high);
  if (kDtype == Dtype::kInt8) return extreme * splat(-1.0f / 128);

  Vec best_scale = extreme * splat(-1.0f / 8), best_fit = splat(0);
  for (float levels = 6.75f; levels < 9.5f; levels += 0.25f) {
    const Vec inverse = splat(-levels) / extreme;
    Vec products = splat(0), squares = splat(0);
    for (int k = 0; k < kSize; ++k) {
      const Vec level = nearest_level<kDtype>(weights[k], inverse);
      products = fma(level, weights[k], products);
      squares = fma(level, level, squares);
    }
    // The least-squares scale for these levels, and how much of the weights' energy it explains.
    const Vec scale = products / squares, fit = scale * products;
    best_scale = where_less(best_fit, fit, scale, best_scale);
    best_fit = max(fit, best_fit);
  }
  return best_scale;
}

template <Dtype kDtype>
bool quantize_weights_to(const float* run, std::byte* codes, uint16_t* scales) {
  constexpr int kSize = group_size(kDtype);
  Vec weights[kRun], poison = splat(0);
  for (int k = 0; k < kRun; ++k) weights[k] = load(run + k * kLanes);
  mix_vectors<kRun>(weights);
  alignas(64) int8_t levels[kRun][kLanes];
  for (int first = 0; first < kRun; first += kSize, scales += kLanes) {
    store_f16(scales, choose_scale<kDtype>(weights + first));
    const Vec scale = load_f16(scales), inverse = splat(1) / scale;
    poison = fma(weights[first], splat(0), fma(scale, splat(0), poison));
    for (int k = first; k < first + kSize; ++k) {
      const Vec level = nearest_level<kDtype>(weights[k], inverse);
      store_low_bits(levels[k], level + splat(kRounder + code_offset(kDtype)));
    }
  }
  for (int k = 0; k < kRun; k += kDtype == Dtype::kInt8 ? 4 : 8, codes += 4 * kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int upper = kDtype == Dtype::kInt8 ? 0 : levels[k + 4 + i][lane] << 4;
        codes[4 * lane + i] = static_cast<std::byte>(levels[k + i][lane] | upper);
      }
    }
  }
  return sum_lanes(poison) == 0;
}

bool quantize_weights(const float* run, Dtype dtype, std::byte* codes, uint16_t* scales) {
  return dtype == Dtype::kInt8 ? quantize_weights_to<Dtype::kInt8>(run, codes, scales)
                               : quantize_weights_to<Dtype::kInt4>(run, codes, scales);
}

}  // namespace
}  // namespace tierline
