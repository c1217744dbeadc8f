// Cuts a product into tiles, and a tile into the shapes that a target's registers hold.
#pragma once

#include "kernels/table.h"
#include "kernels/vector_math.h"

namespace tierline {
namespace {

// Takes an integer because the address may lie outside any allocation.
inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <Dtype kDtype>
inline Vec load_panel_row(const std::byte* from) {
  const auto* bytes = reinterpret_cast<const int8_t*>(from);
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  if constexpr (kDtype == Dtype::kFloat32) return load(reinterpret_cast<const float*>(from));
  if constexpr (kDtype == Dtype::kInt8) return load_i8(bytes);
  if constexpr (kDtype == Dtype::kFloat8) return load_f8(reinterpret_cast<const uint8_t*>(from));
  if constexpr (kDtype == Dtype::kPower) {  // 0 where that would be subnormal
    return low_bits_as_exponent(max(load_i8(bytes), splat(-127)) + splat(kRounder + 127));
  }
  return kDtype == Dtype::kFloat16 ? load_f16(halves) : load_bf16(halves);
}

// Panel rows that lie together: where they start, and how far past them to prefetch.
struct Run {
  ptrdiff_t offset, distance;
};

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

// How many panels fit beside this many rows, if there are registers for so many running sums.
constexpr int panels_at_once(int sums, int rows) {
  return rows < sums ? smaller(kTilePanels, sums / rows) : 1;
}

template <int kRows, int kPanels, class Visit>
inline void for_each_width(int first, int end, Visit visit) {
  for (; first + kPanels <= end; first += kPanels) visit.template operator()<kRows, kPanels>(first);
  if constexpr (kPanels > 1) for_each_width<kRows, kPanels - 1>(first, end, visit);
}

// Calls visit<rows, panels>(first_panel) until a tile is covered. Code is made for each number of
// rows from kFewestRows to kRows.
template <int kSums, int kRows = kTileRows, int kFewestRows = 1, class Visit>
inline void for_each_shape(int row_count, int panel_count, Visit visit) {
  if constexpr (kRows > kFewestRows) {
    if (row_count < kRows) {
      return for_each_shape<kSums, kRows - 1, kFewestRows>(row_count, panel_count, visit);
    }
  }
  for_each_width<kRows, panels_at_once(kSums, kRows)>(0, panel_count, visit);
}

}  // namespace
}  // namespace tierline
