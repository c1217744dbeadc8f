// Products of integers with AVX2. scalar_dot.h defines the operations.
#pragma once

#include "matrix.h"
#include "simd/avx2.h"

namespace tierline {
namespace {

constexpr int kDotRows = 4, kDotAccumulators = 4, kDotUnrolling = 8;

struct Quads {
  __m256i low, high;
};

// The byte multiply-add gives 16 bits, which hold two int8 products or a whole group of int4 ones.
// With any inputs it could saturate, so there the weights lose their offset and pass on their
// signs.
template <Dtype kDtype>
struct Dot {
  static constexpr bool kBytes = kDtype != Dtype::kInt4, kSigned = kDtype == Dtype::kCoded;

  static Quads load(const std::byte* from, int half) {
    const auto decode = [&](int offset) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + offset));
      if (kSigned) return bytes ^ _mm256_set1_epi8(-128);
      return kBytes ? bytes : (half ? _mm256_srli_epi16(bytes, 4) : bytes) & _mm256_set1_epi8(15);
    };
    return {decode(0), decode(32)};
  }

  void open(float start) {
    low = high = kBytes ? bits(kSigned ? kRounder : start) : _mm256_setzero_si256();
  }
  void add(const Quads& weights, const int8_t* inputs) {
    const __m256i x = _mm256_broadcastd_epi32(_mm_loadu_si32(inputs));
    const auto plus = [&](__m256i sums, __m256i codes) {
      const __m256i pairs =
          kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                  : _mm256_maddubs_epi16(codes, x);
      sums = kBytes ? _mm256_add_epi32(sums, pair_sums(pairs)) : _mm256_add_epi16(sums, pairs);
      asm("" : "+x"(sums));  // or the compiler adds in a tree, and runs out of registers
      return sums;
    };
    low = plus(low, weights.low);
    high = plus(high, weights.high);
  }
  Vec close(float start) const {
    const auto finish = [&](__m256i sums) {
      return _mm256_castsi256_ps(kBytes ? sums : _mm256_add_epi32(pair_sums(sums), bits(start)));
    };
    return {finish(low), finish(high)};
  }

  static __m256i bits(float value) { return _mm256_castps_si256(_mm256_set1_ps(value)); }
  static __m256i pair_sums(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

  __m256i low, high;
};

using Bytes [[gnu::vector_size(32)]] = uint32_t;

inline Bytes look_up(const uint8_t* table, Bytes indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

constexpr int kWordAccumulators = 6;

using Pairs = Quads;

inline Pairs load_pairs(const std::byte* from) {
  const auto* halves = reinterpret_cast<const __m256i*>(from);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}

inline void store_pairs(std::byte* to, const Pairs& pairs) {
  auto* halves = reinterpret_cast<__m256i*>(to);
  _mm256_storeu_si256(halves, pairs.low);
  _mm256_storeu_si256(halves + 1, pairs.high);
}

inline Pairs widen_to_pairs(const std::byte* firsts, const std::byte* seconds) {
  const __m128i a = _mm_loadu_si128(reinterpret_cast<const __m128i*>(firsts));
  const __m128i b = _mm_loadu_si128(reinterpret_cast<const __m128i*>(seconds));
  return {_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b)),
          _mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b))};
}

struct WordDot {
  void add(const Pairs& weights, const int16_t* inputs) {
    const __m256i x = _mm256_broadcastd_epi32(_mm_loadu_si32(inputs));
    // As one statement, or the compiler keeps several products at once and runs out of registers.
    const auto plus = [&](__m256i& sums, __m256i codes) {
      __m256i products;
      asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
          : "+x"(sums), "=&x"(products)
          : "x"(codes), "x"(x));
    };
    plus(low, weights.low);
    plus(high, weights.high);
  }
  Vec close() const { return {_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)}; }

  __m256i low = {}, high = {};
};

}  // namespace
}  // namespace tierline
