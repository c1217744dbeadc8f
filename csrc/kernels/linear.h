// A linear layer with floating-point weights.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/float8_linear.h"
#include "kernels/tile.h"

namespace tierline {
namespace {

// Widening in registers takes the multipliers' turns. Many rows share one widening in the cache.
template <Dtype kDtype>
void linear_widened(const LinearCall& call) {
  constexpr size_t kStep = kLanes * element_bytes(kDtype);
  const int inputs = call.weight.inputs,
            length = ceil_div(inputs, ceil_div(inputs, kWidenedInputs));
  const size_t panel_size = panel_bytes(call.weight);
  const std::byte* group = call.weight.data + call.first_panel * panel_size;
  float* sums = call.scratch + kWidenedInputs * kSumStride;
  Tile tile;
  tile.ahead = address_of(group) + call.panel_count * panel_size;
  tile.ahead_step = ceil_div(call.panel_count * kStep, ceil_div(call.row_count, kTileRows));
  for (int begin = 0; begin < inputs; begin += length) {
    tile.end = smaller(length, inputs - begin);
    tile.continues = begin > 0;
    const bool last = begin + length >= inputs;
    for (int p = 0; p < call.panel_count; ++p) {
      float* wide = call.scratch + p * length * kLanes;
      const std::byte* from = group + p * panel_size + begin * kStep;
      for (int k = 0; k < tile.end; ++k)
        store(wide + k * kLanes, load_panel_row<kDtype>(from + k * kStep));
      tile.panels[p] = reinterpret_cast<std::byte*>(wide);
    }
    for_each_tile(call.row_count, [&](int first, int count) {
      find_rows(call, first, count, tile.rows, begin);
      if (last) prefetch_outputs(call, first, count);
      tile.sums = {length < inputs ? sums + first * kSumStride : sums, kSumStride};
      multiply<Dtype::kFloat32, Walk::kShared>(tile, count, call.panel_count);
      if (last) finish_rows(call, first, count, tile.sums.data);
    });
  }
}

template <Dtype kDtype>
void linear_of(const LinearCall& call) {
  if constexpr (kDtype != Dtype::kFloat32 &&
                panels_at_once(kAccumulators, kTileRows) == kTilePanels) {
    if (call.scratch && call.row_count >= 16 * kTileRows && call.row_count <= kScratchRows) {
      return linear_widened<kDtype>(call);
    }
  }
  alignas(64) float sums[kTileRows * kSumStride];
  const size_t panel_size = panel_bytes(call.weight);
  const std::byte* group = call.weight.data + call.first_panel * panel_size;

  Tile tile;
  for (int p = 0; p < call.panel_count; ++p) tile.panels[p] = group + p * panel_size;
  tile.end = call.weight.inputs;
  tile.sums = {sums, kSumStride};
  // The same thread usually takes the next group, so fetch that while this one is multiplied.
  if (call.row_count <= kTileRows) {
    tile.distance = call.panel_count * panel_size;
  } else {
    const int sweeps = ceil_div(call.row_count, kTileRows) *
                       ceil_div(call.panel_count, panels_at_once(kAccumulators, kTileRows));
    tile.ahead = address_of(group) + call.panel_count * panel_size;
    tile.ahead_step = ceil_div(kTilePanels * kLanes * element_bytes(kDtype), sweeps);
  }

  for_each_tile(call.row_count, [&](int first, int count) {
    find_rows(call, first, count, tile.rows);
    prefetch_outputs(call, first, count);
    if (tile.distance != 0) {
      multiply<kDtype, Walk::kStreaming>(tile, count, call.panel_count);
    } else {
      multiply<kDtype, Walk::kShared>(tile, count, call.panel_count);
    }
    finish_rows(call, first, count, sums);
  });
}

void linear(const LinearCall& call) {
  switch (call.weight.dtype) {
    case Dtype::kFloat32:
      return linear_of<Dtype::kFloat32>(call);
    case Dtype::kFloat16:
      return linear_of<Dtype::kFloat16>(call);
    case Dtype::kFloat8:
      return for_each_band(call, float8_linear);
    default:
      return linear_of<Dtype::kBfloat16>(call);
  }
}

}  // namespace
}  // namespace tierline
