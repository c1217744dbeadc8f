// A linear layer with floating-point weights.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/tile.h"

namespace tierline {
namespace {

template <Dtype kDtype>
void linear_of(const LinearCall& call) {
  constexpr size_t kSumStride = kTilePanels * kLanes;
  alignas(64) float sums[kTileRows * kSumStride];
  const size_t panel_size = panel_bytes(call.weight);
  const std::byte* group = call.weight.data + call.first_panel * panel_size;

  Tile tile;
  for (int p = 0; p < call.panel_count; ++p) tile.panels[p] = group + p * panel_size;
  tile.end = call.weight.inputs;
  tile.step = kLanes * element_bytes(kDtype);
  tile.sums = {sums, kSumStride};
  // The same thread usually takes the next group, so fetch that while this one is multiplied.
  if (call.row_count <= kTileRows) {
    tile.stream_distance = call.panel_count * panel_size;
  } else {
    const int sweeps =
        ceil_div(call.row_count, kTileRows) * ceil_div(call.panel_count, panels_at_once(kTileRows));
    tile.ahead = reinterpret_cast<uintptr_t>(group) + call.panel_count * panel_size;
    tile.ahead_step = ceil_div(kTilePanels * static_cast<int>(tile.step), sweeps);
  }

  for_each_tile(call.row_count, [&](int first, int count) {
    for (int r = 0; r < count; ++r) tile.rows[r] = input_row(call, first + r);
    multiply<kDtype>(tile, count, call.panel_count);
    for (int r = 0; r < count; ++r) finish_row(call, sums + r * kSumStride, first + r);
  });
}

void linear(const LinearCall& call) {
  switch (call.weight.dtype) {
    case Dtype::kFloat32:
      return linear_of<Dtype::kFloat32>(call);
    case Dtype::kFloat16:
      return linear_of<Dtype::kFloat16>(call);
    default:
      return linear_of<Dtype::kBfloat16>(call);
  }
}

}  // namespace
}  // namespace tierline
