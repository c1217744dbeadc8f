// A tile's int8 or int4 products, from a target's dot products of four bytes.
#pragma once

#include TIERLINE_DOT_HEADER

namespace tierline {
namespace {

// The running sums of one group. Dot describes the starts.
template <Dtype kDtype, int kRows, int kPanels>
struct Dots {
  [[gnu::always_inline]] void open(const float* const* rows, ptrdiff_t start_at) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) dots[r][p].open(rows[r][start_at]);
    }
  }

  // Adds the products of eight inputs, which take the room of each row's floats k and k + 1.
  [[gnu::always_inline]] void add(const float* const* rows, ptrdiff_t k, const std::byte* codes,
                                  size_t panel_size) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Quads weights[kPanels];
      if (half) asm("" ::: "memory");  // reading the bytes again spares their registers
      const std::byte* line = codes + (kDtype == Dtype::kInt4 ? 0 : half * kLineBytes);
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) weights[p] = Dot<kDtype>::load(line + p * panel_size, half);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const auto* inputs = reinterpret_cast<const int8_t*>(rows[r] + k + half);
#pragma GCC unroll 8
        for (int p = 0; p < kPanels; ++p) dots[r][p].add(weights[p], inputs);
      }
    }
  }

  [[gnu::always_inline]] Vec close(int row, int panel, float start) const {
    return dots[row][panel].close(start);
  }

  Dot<kDtype> dots[kRows][kPanels];
};

}  // namespace
}  // namespace tierline
