// Products of integers with AVX-512 VNNI. scalar_dot.h defines the operations.
#pragma once

#include "matrix.h"
#include "simd/avx512.h"

namespace tierline {
namespace {

constexpr int kDotRows = 6, kDotAccumulators = 24, kDotUnrolling = 16;

using Quads = __m512i;

template <Dtype kDtype>
struct Dot {
  static Quads load(const std::byte* from, int half) {
    const __m512i bytes = _mm512_loadu_si512(from);
    if (kDtype == Dtype::kInt8) return bytes;
    return (half ? _mm512_srli_epi16(bytes, 4) : bytes) & _mm512_set1_epi8(15);
  }

  void open(float start) { sums = _mm512_castps_si512(_mm512_set1_ps(start)); }
  void add(Quads weights, const int8_t* inputs) {
    const __m512i x = _mm512_broadcastd_epi32(_mm_loadu_si32(inputs));
    // With the intrinsic, GCC copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  }
  Vec close(float) const { return {_mm512_castsi512_ps(sums)}; }

  __m512i sums;
};

}  // namespace
}  // namespace tierline
