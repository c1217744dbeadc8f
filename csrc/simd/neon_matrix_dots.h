// A tile's int8 or int4 products, from Arm's matrix multiply-add. quad_dots.h defines the
// operations.
#pragma once

#include "simd/neon_dot.h"

namespace tierline {
namespace {

// One smmla multiplies eight inputs of two rows by those of two outputs. An odd row is paired with
// itself. Codes are made signed as Dot makes them.
template <Dtype kDtype, int kRows, int kPanels>
struct Dots {
  static constexpr int kRowPairs = ceil_div(kRows, 2), kOutputPairs = kLanes / 2;

  static constexpr int second_row(int pair) { return 2 * pair + (2 * pair + 1 < kRows); }

  [[gnu::always_inline]] void open(const float* const* rows, ptrdiff_t start_at) {
    const auto start = [&](int row) {
      return vreinterpret_s32_f32(
          vdup_n_f32(kDtype != Dtype::kInt4 ? kRounder : rows[row][start_at]));
    };
#pragma GCC unroll 8
    for (int r = 0; r < kRowPairs; ++r) {
      const int32x4_t starts = vcombine_s32(start(2 * r), start(second_row(r)));
#pragma GCC unroll 32
      for (int i = 0; i < kPanels * kOutputPairs; ++i) sums[r][i] = starts;
    }
  }

  [[gnu::always_inline]] void add(const float* const* rows, ptrdiff_t k, const std::byte* codes,
                                  size_t panel_size) {
    const auto eight = [&](int row) {
      return vld1_s8(reinterpret_cast<const int8_t*>(rows[row] + k));
    };
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p, codes += panel_size) {
      const Quads early = Dot<kDtype>::load(codes, 0);
      const Quads late = Dot<kDtype>::load(codes + (kDtype != Dtype::kInt4 ? kLineBytes : 0), 1);
#pragma GCC unroll 8
      for (int i = 0; i < kOutputPairs; ++i) {
        const int32x4_t a = vreinterpretq_s32_s8(early.part[i / 2]);
        const int32x4_t b = vreinterpretq_s32_s8(late.part[i / 2]);
        const int8x16_t weights = vreinterpretq_s8_s32(i % 2 ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
#pragma GCC unroll 8
        for (int r = 0; r < kRowPairs; ++r) {
          int32x4_t& sum = sums[r][p * kOutputPairs + i];
          sum = vmmlaq_s32(sum, vcombine_s8(eight(2 * r), eight(second_row(r))), weights);
        }
      }
    }
  }

  [[gnu::always_inline]] Vec close(int row, int panel, float) const {
    return each_part([&](int i) {
      const int32x4_t* both = &sums[row / 2][panel * kOutputPairs + 2 * i];
      const int64x2_t a = vreinterpretq_s64_s32(both[0]), b = vreinterpretq_s64_s32(both[1]);
      return vreinterpretq_f32_s64(row % 2 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
    });
  }

  // Each holds two outputs of one row, and then of the next.
  int32x4_t sums[kRowPairs][kPanels * kOutputPairs];
};

}  // namespace
}  // namespace tierline
