// Products of integers with AVX-512 BW, or with VNNI where that is enabled. scalar_dot.h defines
// the operations.
#pragma once

#include "matrix.h"
#include "simd/avx512.h"

namespace tierline {
namespace {

#ifdef __AVX512VNNI__
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif
constexpr int kDotRows = 6, kDotAccumulators = kVnni ? 24 : 12, kDotUnrolling = kVnni ? 8 : 1;

using Quads = __m512i;

// Without VNNI, the byte multiply-add gives 16 bits, which hold two int8 products or a whole group
// of int4 ones. With any inputs it could saturate, so there the weights lose their offset and pass
// on their signs.
template <Dtype kDtype>
struct Dot {
  static constexpr bool kWide = kVnni || kDtype != Dtype::kInt4;
  static constexpr bool kSigned = !kVnni && kDtype == Dtype::kCoded;

  static Quads load(const std::byte* from, int half) {
    const __m512i bytes = _mm512_loadu_si512(from);
    if (kDtype != Dtype::kInt4) return kSigned ? bytes ^ _mm512_set1_epi8(-128) : bytes;
    return (half ? _mm512_srli_epi16(bytes, 4) : bytes) & _mm512_set1_epi8(15);
  }

  void open(float start) {
    sums = kWide ? bits(kSigned ? kRounder : start) : _mm512_setzero_si512();
  }
  void add(Quads weights, const int8_t* inputs) {
    const __m512i x = _mm512_broadcastd_epi32(_mm_loadu_si32(inputs));
    if constexpr (kVnni) {
      // With the intrinsic, GCC copies each sum to another register and back.
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    } else {
      const __m512i pairs =
          kSigned ? _mm512_maddubs_epi16(_mm512_abs_epi8(weights), with_signs(x, weights))
                  : _mm512_maddubs_epi16(weights, x);
      sums = kWide ? _mm512_add_epi32(sums, pair_sums(pairs)) : _mm512_add_epi16(sums, pairs);
      asm("" : "+v"(sums));  // or the compiler adds in a tree, and runs out of registers
    }
  }
  Vec close(float start) const {
    return {_mm512_castsi512_ps(kWide ? sums : _mm512_add_epi32(pair_sums(sums), bits(start)))};
  }

  static __m512i bits(float value) { return _mm512_castps_si512(_mm512_set1_ps(value)); }
  static __m512i with_signs(__m512i bytes, __m512i signs) {
    return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), bytes);
  }
  static __m512i pair_sums(__m512i words) { return _mm512_madd_epi16(words, _mm512_set1_epi16(1)); }

  __m512i sums;
};

using Bytes [[gnu::vector_size(64)]] = uint32_t;

inline Bytes look_up(const uint8_t* table, Bytes indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(indices)));
}

constexpr int kWordAccumulators = 24;

using Pairs = __m512i;

inline Pairs load_pairs(const std::byte* from) { return _mm512_loadu_si512(from); }

inline void store_pairs(std::byte* to, Pairs pairs) { _mm512_storeu_si512(to, pairs); }

inline Pairs widen_to_pairs(const std::byte* firsts, const std::byte* seconds) {
  const __m128i a = _mm_loadu_si128(reinterpret_cast<const __m128i*>(firsts));
  const __m128i b = _mm_loadu_si128(reinterpret_cast<const __m128i*>(seconds));
  return _mm512_cvtepi8_epi16(_mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b)));
}

struct WordDot {
  void add(Pairs weights, const int16_t* inputs) {
    const __m512i x = _mm512_broadcastd_epi32(_mm_loadu_si32(inputs));
    if constexpr (kVnni) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    } else {
      __m512i products;
      asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(products)
          : "v"(weights), "v"(x));
    }
  }
  Vec close() const { return {_mm512_cvtepi32_ps(sums)}; }

  __m512i sums = {};
};

}  // namespace
}  // namespace tierline
