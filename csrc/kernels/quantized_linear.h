// A linear layer with int8 or int4 weights.
//
// A group's sum is an exact integer. It is multiplied by the weights' scale, and added to its
// output's one chain with the inputs' scale. So a tile's shape changes no bit here either.
#pragma once

#include TIERLINE_DOT_HEADER
#include "kernels/epilogue.h"
#include "kernels/tile.h"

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
  constexpr int kLines = kSize / 4 / kHalves;
  const ptrdiff_t groups = tile.groups, distance = tile.stream_distance;
  const size_t panel_size = tile.panel_size, ahead_step = tile.ahead_step;
  const std::byte* codes = tile.panels + first_panel * panel_size;
  const std::byte* scales = codes + groups * kLines * kLineBytes;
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
    const ptrdiff_t scale_at = groups * kSize / 4 + 2 * group, start_at = scale_at + 1;
    Dot<kDtype> dots[kRows][kPanels];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) dots[r][p].open(rows[r][start_at]);
    }
#pragma GCC unroll kDotUnrolling
    for (int line = 0; line < kLines; ++line, codes += kLineBytes) {
      if (!kStreaming) prefetch(ahead += ahead_step);
#pragma GCC unroll 2
      for (int half = 0; half < kHalves; ++half, ++k) {
        Quads weights[kPanels];
        if (half) asm("" ::: "memory");  // reading the bytes again spares their registers
#pragma GCC unroll 8
        for (int p = 0; p < kPanels; ++p) {
          const std::byte* from = codes + p * panel_size;
          weights[p] = Dot<kDtype>::load(from, half);
          if (kStreaming && half == 0) prefetch(reinterpret_cast<uintptr_t>(from) + distance);
        }
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const auto* inputs = reinterpret_cast<const int8_t*>(rows[r] + k);
#pragma GCC unroll 8
          for (int p = 0; p < kPanels; ++p) dots[r][p].add(weights[p], inputs);
        }
      }
    }
#pragma GCC unroll 8
    for (int p = 0; p < kPanels; ++p) {
      const std::byte* from = scales + p * panel_size;
      if (kStreaming) prefetch(reinterpret_cast<uintptr_t>(from) + distance);
      // A float16 times kRounder is exact, so one rounding gives the plain sum times the scale.
      const Vec scale = load_f16(reinterpret_cast<const uint16_t*>(from));
      const Vec excess = scale * splat(-kRounder);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Vec product = fma(dots[r][p].close(rows[r][start_at]), scale, excess);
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

constexpr int dot_panels(int rows) {
  return rows < kDotAccumulators ? smaller(kTilePanels, kDotAccumulators / rows) : 1;
}

template <Dtype kDtype, bool kStreaming, int kRows, int kPanels = dot_panels(kRows)>
inline void dot_panels_from(IntegerTile& tile, int first, int end) {
  for (; first + kPanels <= end; first += kPanels) {
    dot_fixed<kDtype, kStreaming, kRows, kPanels>(tile, first);
  }
  if constexpr (kPanels > 1) {
    dot_panels_from<kDtype, kStreaming, kRows, kPanels - 1>(tile, first, end);
  }
}

template <Dtype kDtype, int kRows = kDotRows>
inline void dot(IntegerTile& tile, int row_count, int panel_count) {
  if constexpr (kRows > 1) {
    if (row_count < kRows) return dot<kDtype, kRows - 1>(tile, row_count, panel_count);
  }
  if (tile.stream_distance != 0) {
    dot_panels_from<kDtype, true, kRows>(tile, 0, panel_count);
  } else if constexpr (2 * kRows >= kDotRows) {  // where tiles share panels, none is shorter
    dot_panels_from<kDtype, false, kRows>(tile, 0, panel_count);
  }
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
    const int sweeps =
        ceil_div(call.row_count, kDotRows) * ceil_div(call.panel_count, dot_panels(kDotRows));
    const size_t steps = sweeps * code_bytes(kDtype, call.weight.inputs) / kLineBytes;
    tile.ahead = reinterpret_cast<uintptr_t>(tile.panels) + size;
    tile.ahead_step = size / steps + 1;
  }

  for_each_tile<kDotRows>(call.row_count, [&](int first, int count) {
    find_rows(call, first, count, tile.rows);
    prefetch_outputs(call, first, count);
    dot<kDtype>(tile, count, call.panel_count);
    finish_rows(call, first, count, sums);
  });
}

void quantized_linear(const LinearCall& call) {
  if (call.weight.dtype == Dtype::kInt8) return quantized_linear_of<Dtype::kInt8>(call);
  quantized_linear_of<Dtype::kInt4>(call);
}

}  // namespace
}  // namespace tierline
