// AVX-512 F and BW. scalar.h defines the operations.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace tierline {
namespace {

constexpr int kAccumulators = 24;

struct Vec {
  __m512 all;
};

inline __m256i load_halves(const uint16_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

inline Vec splat(float value) { return {_mm512_set1_ps(value)}; }
inline Vec load(const float* from) { return {_mm512_loadu_ps(from)}; }
inline Vec load_f16(const uint16_t* from) { return {_mm512_cvtph_ps(load_halves(from))}; }
inline Vec load_bf16(const uint16_t* from) {
  // Of two copies of the eight words, the first keeps each low half and the second each high half.
  constexpr long long kLow01 = 0x0504808001008080, kLow23 = 0x0d0c808009088080;
  constexpr long long kHigh01 = 0x0706808003028080, kHigh23 = 0x0f0e80800b0a8080;
  const __m512i pick =
      _mm512_set_epi64(kHigh23, kHigh01, kHigh23, kHigh01, kLow23, kLow01, kLow23, kLow01);
  return {
      _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(load_halves(from)), pick))};
}
inline Vec load_f8(const uint8_t* from) {
  const __m256i words =
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return {_mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(~0x4000))};
}
inline void store(float* to, Vec a) { _mm512_storeu_ps(to, a.all); }
inline void store_f16(uint16_t* to, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, a.all, _MM_FROUND_TO_NEAREST_INT));
}

inline Vec operator+(Vec a, Vec b) { return {a.all + b.all}; }
inline Vec operator-(Vec a, Vec b) { return {a.all - b.all}; }
inline Vec operator*(Vec a, Vec b) { return {a.all * b.all}; }
inline Vec operator/(Vec a, Vec b) { return {a.all / b.all}; }
inline Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
inline Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.all, b.all)}; }
inline Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.all, b.all)}; }
inline Vec zero_where_less(Vec a, Vec b, Vec value) {
  return {_mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a.all, b.all, _CMP_NLT_UQ), value.all)};
}
inline Vec low_bits_as_exponent(Vec a) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.all), 23))};
}
inline Vec where_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return {
      _mm512_mask_mov_ps(otherwise.all, _mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), then.all)};
}
template <int kDistance>
inline Vec swap_lanes(Vec a) {
  constexpr int kOrder = kDistance == 8 || kDistance == 2 ? 0x4e : 0xb1;
  return {kDistance >= 4 ? _mm512_shuffle_f32x4(a.all, a.all, kOrder)
                         : _mm512_permute_ps(a.all, kOrder)};
}

inline Vec load_i8(const int8_t* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes))};
}
inline void store_low_bits(int8_t* to, Vec a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm512_cvtepi32_epi8(_mm512_castps_si512(a.all)));
}
inline void store_low_bits(int16_t* to, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(_mm512_castps_si512(a.all)));
}

}  // namespace
}  // namespace tierline
