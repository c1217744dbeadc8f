// The floating-point product behind linear layers, attention scores and attention values.
//
// Lanes run across outputs, so each output is a single chain of fused multiply-adds over the inner
// index. A tile's shape therefore decides only which outputs are computed together.
#pragma once

#include "kernels/tiling.h"

namespace tierline {
namespace {

// How a tile meets its panels, and what it prefetches meanwhile.
enum class Walk {
  kShared,     // other tiles read them too; fetches from `ahead` on, by ahead_step for each k
  kStreaming,  // it alone reads them; fetches `distance` past each read
  kRuns,       // as kStreaming, through rows that are `step` apart in scattered runs
};

// sums[r][p * kLanes + lane] = the sum over k in [begin, end) of rows[r][k] * panels[p][k][lane].
// A tile that `continues` adds to the chains that `sums` already holds.
struct Tile {
  const float* rows[kTileRows];
  const std::byte* panels[kTilePanels];
  int begin = 0, end = 0;
  bool continues = false;
  Rows sums{};
  uintptr_t ahead = 0;
  size_t ahead_step = 0;
  ptrdiff_t distance = 0;
  const Run* runs = nullptr;  // each of 2^run_shift values of k
  int run_shift = 0;
  ptrdiff_t step = 0;
};

template <Dtype kDtype, Walk kWalk, int kRows, int kPanels>
[[gnu::noinline]] void multiply_fixed(Tile& tile, int first_panel) {
  constexpr ptrdiff_t kStep = kLanes * element_bytes(kDtype);
  const float* rows[kRows];
  const std::byte* panels[kPanels];
  Vec sums[kRows][kPanels];
#pragma GCC unroll 8
  for (int p = 0; p < kPanels; ++p) panels[p] = tile.panels[first_panel + p];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    rows[r] = tile.rows[r];
    const float* from = tile.sums.data + r * tile.sums.stride + first_panel * kLanes;
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p)
      sums[r][p] = tile.continues ? load(from + p * kLanes) : splat(0);
  }

  const auto add = [&](ptrdiff_t k, ptrdiff_t offset,
                       ptrdiff_t distance) __attribute__((always_inline)) {
    Vec weights[kPanels];
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) {
      weights[p] = load_panel_row<kDtype>(panels[p] + offset);
      const bool new_line = kWalk == Walk::kStreaming || p * kStep % kLineBytes == 0;
      if (kWalk != Walk::kShared && new_line) {
        prefetch(address_of(panels[p]) + offset + distance);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec x = splat(rows[r][k]);
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) sums[r][p] = fma(x, weights[p], sums[r][p]);
    }
  };
  ptrdiff_t k = tile.begin;
  if constexpr (kWalk == Walk::kRuns) {
    const ptrdiff_t step = tile.step, mask = (1 << tile.run_shift) - 1;
    while (k < tile.end) {
      const Run run = tile.runs[k >> tile.run_shift];
      const ptrdiff_t end = smaller(tile.end, static_cast<int>(k | mask) + 1);
      for (ptrdiff_t offset = run.offset + (k & mask) * step; k < end; ++k, offset += step) {
        add(k, offset, run.distance);
      }
    }
  } else {
    const ptrdiff_t end = tile.end, distance = tile.distance;
    const size_t ahead_step = tile.ahead_step;
    uintptr_t ahead = tile.ahead;
    do {
      add(k, k * kStep, distance);
      if (kWalk == Walk::kShared) prefetch(ahead += ahead_step);
    } while (++k < end);
    tile.ahead = ahead;
  }

  asm("" ::: "memory");  // or the addresses below are kept through the loop
  float* to = tile.sums.data + first_panel * kLanes;
  const size_t stride = tile.sums.stride;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, to += stride) {
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) store(to + p * kLanes, sums[r][p]);
  }
}

// The tile has at least one k.
template <Dtype kDtype, Walk kWalk>
inline void multiply(Tile& tile, int row_count, int panel_count) {
  for_each_shape<kAccumulators>(row_count, panel_count, [&]<int kRows, int kPanels>(int first) {
    multiply_fixed<kDtype, kWalk, kRows, kPanels>(tile, first);
  });
}

}  // namespace
}  // namespace tierline
