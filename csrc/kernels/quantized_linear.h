// A linear layer with int8 or int4 weights.
//
// A group's sum is an exact integer. It is multiplied by the weights' scale, and added to its
// output's one chain with the inputs' scale. So a tile's shape changes no bit here either.
#pragma once

#include "kernels/coded_linear.h"
#include "kernels/epilogue.h"
#include "kernels/tiling.h"
#include "kernels/word_linear.h"
#include "simd/dots.h"

namespace tierline {
namespace {

struct IntegerTile {
  const float* rows[kDotRows];
  const std::byte* panels;
  size_t panel_size;
  int groups;
  float* sums;  // [row][kTilePanels][lane]
  // As in Tile, but `ahead` advances once for each kLineBytes of a panel.
  ptrdiff_t stream_distance = 0;
  uintptr_t ahead = 0;
  size_t ahead_step = 0;
};

template <Dtype kDtype, bool kStreaming, int kRows, int kPanels>
[[gnu::noinline]] void dot_fixed(IntegerTile& tile, int first_panel) {
  constexpr int kSize = group_size(kDtype), kHalves = kDtype == Dtype::kInt8 ? 1 : 2;
  constexpr int kEightBytes = 8 * kLanes / kHalves;  // the codes for eight inputs
  const ptrdiff_t groups = tile.groups, distance = tile.stream_distance;
  const size_t panel_size = tile.panel_size, ahead_step = tile.ahead_step;
  const std::byte* codes = tile.panels + first_panel * panel_size;
  const std::byte* scales = codes + groups * (kSize / 8) * kEightBytes;
  uintptr_t ahead = tile.ahead;
  const float* rows[kRows];
  Vec totals[kRows][kPanels];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    rows[r] = tile.rows[r];
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) totals[r][p] = splat(0);
  }

  for (ptrdiff_t group = 0, k = 0; group < groups; ++group, scales += kLanes * sizeof(uint16_t)) {
    const ptrdiff_t scale_at = groups * kSize / 4 + group / kHalves * kRunFacts;
    const ptrdiff_t start_at = scale_at + kHalves + group % kHalves;
    Dots<kDtype, kRows, kPanels> dots;
    dots.open(rows, start_at);
#pragma GCC unroll kDotUnrolling
    for (int done = 0; done < kSize; done += 8, k += 2, codes += kEightBytes) {
#pragma GCC unroll 2
      for (int line = 0; line < kEightBytes; line += kLineBytes) {
        if (!kStreaming) prefetch(ahead += ahead_step);
#pragma GCC unroll 8
        for (int p = 0; p < kStreaming * kPanels; ++p) {
          prefetch(address_of(codes + p * panel_size) + line + distance);
        }
      }
      dots.add(rows, k, codes, panel_size);
    }
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) {
      const std::byte* from = scales + p * panel_size;
      if (kStreaming) prefetch(address_of(from) + distance);
      // A float16 times kRounder is exact, so one rounding gives the plain sum times the scale.
      const Vec scale = load_f16(reinterpret_cast<const uint16_t*>(from));
      const Vec excess = scale * splat(-kRounder);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Vec product = fma(dots.close(r, p, rows[r][start_at]), scale, excess);
        totals[r][p] = fma(product, splat(rows[r][scale_at]), totals[r][p]);
      }
    }
  }

  tile.ahead = ahead;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) {
      store(tile.sums + (r * kTilePanels + first_panel + p) * kLanes, totals[r][p]);
    }
  }
}

template <Dtype kDtype, bool kStreaming>
inline void dot(IntegerTile& tile, int row_count, int panel_count) {
  constexpr int kFewestRows = kStreaming ? 1 : ceil_div(kDotRows, 2);  // see for_each_tile
  for_each_shape<kDotAccumulators, kDotRows, kFewestRows>(
      row_count, panel_count, [&]<int kRows, int kPanels>(int first) {
        dot_fixed<kDtype, kStreaming, kRows, kPanels>(tile, first);
      });
}

template <Dtype kDtype>
void quantized_linear_of(const LinearCall& call) {
  alignas(64) float sums[kDotRows * kTilePanels * kLanes];
  IntegerTile tile;
  tile.panel_size = panel_bytes(call.weight);
  tile.panels = call.weight.data + call.first_panel * tile.panel_size;
  tile.groups = group_count(call.weight);
  tile.sums = sums;
  const size_t size = call.panel_count * tile.panel_size;
  if (call.row_count <= kDotRows) {
    tile.stream_distance = size;
  } else {
    const int sweeps = ceil_div(call.row_count, kDotRows) *
                       ceil_div(call.panel_count, panels_at_once(kDotAccumulators, kDotRows));
    const size_t steps = sweeps * code_bytes(kDtype, call.weight.inputs) / kLineBytes;
    tile.ahead = address_of(tile.panels) + size;
    tile.ahead_step = size / steps + 1;
  }

  for_each_tile<kDotRows>(call.row_count, [&](int first, int count) {
    find_rows(call, first, count, tile.rows);
    prefetch_outputs(call, first, count);
    if (tile.stream_distance != 0) {
      dot<kDtype, true>(tile, count, call.panel_count);
    } else {
      dot<kDtype, false>(tile, count, call.panel_count);
    }
    finish_rows(call, first, count, sums);
  });
}

void quantized_linear(const LinearCall& call) {
  if (call.weight.dtype == Dtype::kInt16) return word_linear(call);
  if (call.weight.dtype == Dtype::kCoded) return coded_linear(call);
  if (call.weight.dtype == Dtype::kInt8) return quantized_linear_of<Dtype::kInt8>(call);
  quantized_linear_of<Dtype::kInt4>(call);
}

}  // namespace
}  // namespace tierline
