// The one product behind linear layers, attention scores and attention values.
//
// Lanes run across outputs, so each output is a single chain of fused multiply-adds over the inner
// index. A tile's shape therefore decides only which outputs are computed together.
#pragma once

#include "kernels/table.h"
#include "kernels/vector_math.h"

namespace tierline {
namespace {

// sums[r][p * kLanes + lane] = the sum over k in [begin, end) of rows[r][k] * panels[p][k][lane].
// A tile that begins past 0 continues the chains that `sums` already holds.
struct Tile {
  const float* rows[kTileRows];
  const std::byte* panels[kTilePanels];
  int begin = 0, end = 0;
  ptrdiff_t step = 0;  // bytes from one k to the next in a panel
  // Panels may be scattered: each run of 2^run_shift values of k has its own byte offset.
  const ptrdiff_t* run_offsets = nullptr;
  int run_shift = 30;
  Rows sums{};
  // A streaming tile, the only one to read its panels, prefetches this far past each panel read.
  ptrdiff_t stream_distance = 0;
  // Any other tile prefetches from this address on, advancing by ahead_step for each k.
  uintptr_t ahead = 0;
  size_t ahead_step = 0;
};

template <Dtype kDtype>
inline Vec load_panel_row(const std::byte* from) {
  if constexpr (kDtype == Dtype::kFloat32) return load(reinterpret_cast<const float*>(from));
  if constexpr (kDtype == Dtype::kInt8) return load_i8(reinterpret_cast<const int8_t*>(from));
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  return kDtype == Dtype::kFloat16 ? load_f16(halves) : load_bf16(halves);
}

// Takes an integer because the address may lie outside any allocation.
inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <Dtype kDtype, bool kStreaming, int kRows, int kPanels>
[[gnu::noinline]] void multiply_fixed(Tile& tile, int first_panel) {
  const float* rows[kRows];
  const std::byte* panels[kPanels];
  Vec sums[kRows][kPanels];
  float* const output = tile.sums.data + first_panel * kLanes;
  const size_t stride = tile.sums.stride;
  const ptrdiff_t step = tile.step, distance = tile.stream_distance;
  const size_t ahead_step = tile.ahead_step;
  uintptr_t ahead = tile.ahead;
#pragma GCC unroll 8
  for (int p = 0; p < kPanels; ++p) panels[p] = tile.panels[first_panel + p];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    rows[r] = tile.rows[r];
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) {
      sums[r][p] = tile.begin > 0 ? load(output + r * stride + p * kLanes) : splat(0);
    }
  }
  for (ptrdiff_t k = tile.begin; k < tile.end;) {
    const ptrdiff_t run = k >> tile.run_shift, run_begin = run << tile.run_shift;
    const ptrdiff_t run_end = smaller(tile.end, static_cast<int>((run + 1) << tile.run_shift));
    ptrdiff_t offset = (tile.run_offsets ? tile.run_offsets[run] : 0) + (k - run_begin) * step;
    do {
      Vec weights[kPanels];
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) {
        weights[p] = load_panel_row<kDtype>(panels[p] + offset);
        if (kStreaming) prefetch(reinterpret_cast<uintptr_t>(panels[p]) + offset + distance);
      }
      if (!kStreaming) prefetch(ahead += ahead_step);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Vec x = splat(rows[r][k]);
#pragma GCC unroll 8
        for (int p = 0; p < kPanels; ++p) sums[r][p] = fma(x, weights[p], sums[r][p]);
      }
      offset += step;
    } while (++k < run_end);
  }
  tile.ahead = ahead;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) store(output + r * stride + p * kLanes, sums[r][p]);
  }
}

// How many panels the target's registers hold beside this many rows.
constexpr int panels_at_once(int rows) { return smaller(kTilePanels, kAccumulators / rows); }

template <Dtype kDtype, bool kStreaming, int kRows, int kPanels = panels_at_once(kRows)>
inline void multiply_panels(Tile& tile, int first, int end) {
  for (; first + kPanels <= end; first += kPanels) {
    multiply_fixed<kDtype, kStreaming, kRows, kPanels>(tile, first);
  }
  if constexpr (kPanels > 1) {
    multiply_panels<kDtype, kStreaming, kRows, kPanels - 1>(tile, first, end);
  }
}

template <Dtype kDtype, int kRows = kTileRows>
inline void multiply(Tile& tile, int row_count, int panel_count) {
  if constexpr (kRows > 1) {
    if (row_count < kRows) return multiply<kDtype, kRows - 1>(tile, row_count, panel_count);
  }
  if (tile.stream_distance != 0) {
    multiply_panels<kDtype, true, kRows>(tile, 0, panel_count);
  } else {
    multiply_panels<kDtype, false, kRows>(tile, 0, panel_count);
  }
}

// Calls visit(first, count) for tiles of nearly equal height; a short last tile would leave the
// multipliers waiting on each other.
template <int kMostRows = kTileRows, class Visit>
inline void for_each_tile(int row_count, Visit visit) {
  for (int first = 0, tiles = ceil_div(row_count, kMostRows); tiles > 0; --tiles) {
    const int count = ceil_div(row_count - first, tiles);
    visit(first, count);
    first += count;
  }
}

}  // namespace
}  // namespace tierline
