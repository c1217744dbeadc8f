// A linear layer with a checkpoint's float8 codes.
//
// The inputs are cut wherever the scale changes, and every kFloat8Piece. A piece is one chain of
// fused multiply-adds on the codes, and joins its output's total with its scale.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/planes.h"
#include "kernels/tile.h"

namespace tierline {
namespace {

constexpr int kFloat8Piece = 512;  // changing it changes results
static_assert(kFloat8Piece <= kWidenedInputs);

inline void float8_linear(const LinearCall& call) {
  const Coding& coding = *call.weight.coding;
  const int inputs = call.weight.inputs, panels = call.panel_count;
  const size_t panel_size = coding.panel_bytes, distance = panels * panel_size;
  const std::byte* const group = call.weight.data + call.first_panel * panel_size;
  const bool widened = call.row_count > kTileRows;  // once, for all tiles
  alignas(64) float sums[kTileRows * kSumStride];
  float* const totals = call.scratch + kWidenedInputs * kSumStride;
  Tile tile;
  tile.sums = {sums, kSumStride};
  tile.distance = distance;
  tile.ahead = address_of(group) + distance;
  tile.ahead_step = ceil_div(panels * kLanes, ceil_div(call.row_count, kTileRows));
  for (int begin = 0, end; begin < inputs; begin = end) {
    end = smaller(smaller(inputs, begin + kFloat8Piece),
                  round_up(begin + 1, coding.planes[kScales].group));
    tile.end = end - begin;
    Vec scales[kTilePanels];
    for (int p = 0; p < panels; ++p) {
      const Planes planes{coding, group + p * panel_size, tile.distance};
      scales[p] = planes.at(kScales, begin) * splat(1 / kFloat8Share);
      const std::byte* codes = planes.panel + begin * kLanes;
      float* wide = call.scratch + p * kFloat8Piece * kLanes;
      for (int i = 0; widened && i < tile.end * kLanes; i += kLanes) {
        store(wide + i, load_panel_row<Dtype::kFloat8>(codes + i));
      }
      tile.panels[p] = widened ? reinterpret_cast<std::byte*>(wide) : codes;
    }
    for_each_tile(call.row_count, [&](int first, int count) {
      find_rows(call, first, count, tile.rows, begin);
      if (widened) {
        multiply<Dtype::kFloat32, Walk::kShared>(tile, count, panels);
      } else {
        multiply<Dtype::kFloat8, Walk::kStreaming>(tile, count, panels);
      }
      float* const total = totals + first * kSumStride;
      for_each_output<1>(call, first, count, [&](float*, int p, int at) {
        store(total + at, fma(load(sums + at), scales[p], begin ? load(total + at) : splat(0)));
      });
      if (end == inputs) finish_rows(call, first, count, total);
    });
  }
}

}  // namespace
}  // namespace tierline
