// Products of integers with AVX-512 BW. scalar_dot.h defines the operations.
#pragma once

#include "matrix.h"
#include "simd/avx512.h"

namespace tierline {
namespace {

constexpr int kDotRows = 4, kDotAccumulators = 8, kDotUnrolling = 4;

struct Quads {
  __m512i magnitudes;
  __mmask64 negative;
};

// The byte multiply-add saturates at 16 bits. With int8, the weights' signs move to the inputs to
// stay under that. With int4, a whole group's sum does.
template <Dtype kDtype>
struct Dot {
  static constexpr bool kBytes = kDtype == Dtype::kInt8;

  static Quads load(const std::byte* from, int half) {
    const __m512i bytes = _mm512_loadu_si512(from), weights = bytes ^ _mm512_set1_epi8(-128);
    if (kBytes) return {_mm512_abs_epi8(weights), _mm512_movepi8_mask(weights)};
    return {(half ? _mm512_srli_epi16(bytes, 4) : bytes) & _mm512_set1_epi8(15), 0};
  }

  void open(float) { sums = kBytes ? bits(kRounder) : _mm512_setzero_si512(); }
  void add(const Quads& weights, const int8_t* inputs) {
    __m512i x = _mm512_broadcastd_epi32(_mm_loadu_si32(inputs));
    if (kBytes) x = _mm512_mask_sub_epi8(x, weights.negative, _mm512_setzero_si512(), x);
    const __m512i products = _mm512_maddubs_epi16(weights.magnitudes, x);
    sums = kBytes ? _mm512_add_epi32(sums, pair_sums(products)) : _mm512_add_epi16(sums, products);
    asm("" : "+v"(sums));  // or the compiler adds in a tree, and runs out of registers
  }
  Vec close(float start) const {
    return {_mm512_castsi512_ps(kBytes ? sums : _mm512_add_epi32(pair_sums(sums), bits(start)))};
  }

  static __m512i bits(float value) { return _mm512_castps_si512(_mm512_set1_ps(value)); }
  static __m512i pair_sums(__m512i words) { return _mm512_madd_epi16(words, _mm512_set1_epi16(1)); }

  __m512i sums;
};

}  // namespace
}  // namespace tierline
