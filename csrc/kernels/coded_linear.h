// A linear layer with a checkpoint's integer codes.
//
// A group's sum is an exact integer. It is multiplied by the weights' scale, and added to its
// output's one chain with the inputs' scale. Any bias follows, times the sum of the inputs.
#pragma once

#include "kernels/coded_chunk.h"

namespace tierline {
namespace {

// The inputs that are widened at once.
constexpr int kChunk = 1024, kMostChunkGroups = kChunk / kLanes;
constexpr int kChunkLines = kChunk / 4 + 1;  // one more, so that panels take different cache sets
static_assert(kChunkLines + 2 * kMostChunkGroups <= kWidenedInputs);

struct CodedTile {
  const float* rows[kDotRows];
  const std::byte* codes;        // of the chunk, in the first panel
  size_t codes_apart;            // from one panel to the next
  const float *scales, *biases;  // [group][kTilePanels][lane]; there may be no biases
  int first_group, group_count, group_size;
  int facts, facts_apart;  // where a row has them
  float* totals;           // [row][kTilePanels][lane]
  // With each line of codes, it fetches `ahead` in each of the panels to come, and advances that.
  uintptr_t ahead;
  size_t ahead_step, panel_size;
};

template <Dtype kForm, int kRows, int kPanels>
[[gnu::noinline]] void dot_codes(const CodedTile& tile, int first_panel) {
  constexpr int kEightBytes = kForm == Dtype::kInt4 ? kLineBytes : 2 * kLineBytes;
  const size_t codes_apart = tile.codes_apart, panel_size = tile.panel_size, step = tile.ahead_step;
  const ptrdiff_t size = tile.group_size / 4, apart = tile.facts_apart;
  const std::byte* codes = tile.codes + first_panel * codes_apart;
  uintptr_t ahead = tile.ahead + first_panel * panel_size;
  float* const totals = tile.totals + first_panel * kLanes;
  const float* rows[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) rows[r] = tile.rows[r];

  ptrdiff_t k = tile.first_group * size, facts = tile.facts + tile.first_group;
  for (int at = first_panel * kLanes; at < tile.group_count * kSumStride;
       at += kSumStride, ++facts) {
    const ptrdiff_t start_at = facts + (kForm == Dtype::kInt4 ? kNibbleStart : kByteStart) * apart;
    Dots<kForm, kRows, kPanels> dots;
    dots.open(rows, start_at);
    const ptrdiff_t end = k + size;
    do {
#pragma GCC unroll 2
      for (int line = 0; line < kEightBytes; line += kLineBytes, ahead += step) {
#pragma GCC unroll 8
        for (int p = 0; p < kPanels; ++p) prefetch(ahead + p * panel_size);
      }
      dots.add(rows, k, codes, codes_apart);
      codes += kEightBytes;
    } while ((k += 2) < end);

    const auto close = [&]<bool kBiased>() __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int p = 0; p < kPanels; ++p) {
        const Vec scale = load(tile.scales + at + p * kLanes), excess = scale * splat(-kRounder);
        const Vec bias = kBiased ? load(tile.biases + at + p * kLanes) : splat(0);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          float* const to = totals + r * kSumStride + p * kLanes;
          const Vec product = fma(dots.close(r, p, rows[r][start_at]), scale, excess);
          const Vec total = fma(product, splat(rows[r][facts + kInputScale * apart]), load(to));
          store(to, kBiased ? fma(bias, splat(rows[r][facts + kInputSum * apart]), total) : total);
        }
      }
    };
    tile.biases ? close.template operator()<true>() : close.template operator()<false>();
  }
}

template <Dtype kForm>
void coded_linear_of(const LinearCall& call) {
  const Coding& coding = *call.weight.coding;
  const int inputs = round_up(call.weight.inputs, kCodedUnit), panels = call.panel_count;
  const int tiles = ceil_div(call.row_count, kDotRows);
  const int stored_bytes = coding.bits == 8 ? kLanes : kLanes / 2;  // for an input, less high bits
  const size_t panel_size = coding.panel_bytes;
  const ptrdiff_t distance = panels * panel_size;  // the same thread usually takes the next group
  const std::byte* const group = call.weight.data + call.first_panel * panel_size;
  auto* const widened = reinterpret_cast<std::byte*>(call.scratch);
  float* const scales = call.scratch + kChunkLines * kSumStride;
  float* const biases = scales + kMostChunkGroups * kSumStride;
  float* const totals = call.scratch + kWidenedInputs * kSumStride;

  const size_t early_step = tiles <= 2 ? kLineBytes : 0;  // more rows hide the fetching anyway

  CodedTile tile;
  tile.codes_apart = is_tile_form(coding) ? panel_size : kChunkLines * kLineBytes;
  tile.scales = scales;
  tile.biases =
      coding.planes[kOffsets].group || coding.planes[kZeroPoints].group ? biases : nullptr;
  tile.group_size = coding.group;
  tile.facts = coded_floats(inputs);
  tile.facts_apart = fact_floats(inputs, coding.group);
  tile.panel_size = panel_size;
  for (int begin = 0, end; begin < inputs; begin = end) {
    end = smaller(inputs, begin + kChunk);
    const std::byte* const stored = group + begin * stored_bytes;
    const uintptr_t next = address_of(stored) + distance;
    for (int p = 0; p < panels; ++p) {
      const Planes panel{coding, group + p * panel_size, distance, next + p * panel_size,
                         early_step};
      if (!is_tile_form(coding)) widen_codes(panel, begin, end, widened + p * tile.codes_apart);
      widen_scales(panel, begin, end, scales + p * kLanes, biases + p * kLanes);
      tile.ahead = panel.ahead - p * panel_size;
    }
    tile.codes = is_tile_form(coding) ? stored : widened;
    tile.first_group = begin / coding.group;
    tile.group_count = (end - begin) / coding.group;
    const int unfetched = (end - begin) * stored_bytes - static_cast<int>(tile.ahead - next);
    tile.ahead_step = ceil_div(unfetched, tiles * (end - begin) / (kForm == Dtype::kInt4 ? 8 : 4));
    for_each_tile<kDotRows>(call.row_count, [&](int first, int count) {
      find_rows(call, first, count, tile.rows);
      tile.totals = totals + first * kSumStride;
      for (int i = 0; begin == 0 && i < count * kSumStride; i += kLanes)
        store(tile.totals + i, splat(0));
      if (end == inputs) prefetch_outputs(call, first, count);
      for_each_shape<kDotAccumulators, kDotRows>(count, panels,
                                                 [&]<int kRows, int kPanels>(int panel) {
                                                   dot_codes<kForm, kRows, kPanels>(tile, panel);
                                                 });
      if (end == inputs) finish_rows(call, first, count, tile.totals);
      tile.ahead += unfetched / tiles;
    });
  }
}

inline void coded_linear(const LinearCall& call) {
  for_each_band(call, is_nibbles(*call.weight.coding) ? coded_linear_of<Dtype::kInt4>
                                                      : coded_linear_of<Dtype::kCoded>);
}

}  // namespace
}  // namespace tierline
