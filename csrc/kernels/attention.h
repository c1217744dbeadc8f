// Attention over one piece of a paged context, the same for prompts and generation.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/tile.h"

namespace tierline {
namespace {

template <class Element>
constexpr Dtype kCacheDtype = sizeof(Element) == 1   ? Dtype::kInt8
                              : sizeof(Element) == 2 ? Dtype::kFloat16
                                                     : Dtype::kFloat32;

template <class Element>
inline const Element* block_at(const AttentionCall& call, int position) {
  const size_t block = call.blocks[position >> __builtin_ctz(call.block_tokens)];
  return static_cast<const Element*>(call.head) + block * (call.block_stride / sizeof(Element));
}

// The keys of kLanes positions as a panel. Blocks shorter than that are gathered into `spare`.
template <class Element>
inline const Element* key_panel(const AttentionCall& call, int position, int end, Element* spare) {
  const int tokens = call.block_tokens;
  if (tokens >= kLanes)
    return block_at<Element>(call, position) + (position & (tokens - 1)) * call.head_dim;
  for (int lane = 0; lane < kLanes && position + lane < end; lane += tokens) {
    const Element* keys = block_at<Element>(call, position + lane);
    for (int d = 0; d < call.head_dim; ++d) {
      for (int t = 0; t < tokens; ++t) spare[d * kLanes + lane + t] = keys[d * tokens + t];
    }
  }
  return spare;
}

// Lanes past a row's length get scores from stale keys; nothing reads them.
template <class Element>
inline void score_keys(const AttentionCall& call) {
  const int length = call.lengths[call.row_count - 1];
  Tile tile;
  tile.end = call.head_dim;
  tile.step = kLanes * sizeof(Element);
  tile.ahead = reinterpret_cast<uintptr_t>(call.scores);
  // The values lie at a fixed distance behind their keys and are needed next.
  if (call.row_count <= kTileRows) {
    tile.stream_distance = call.block_tokens * call.head_dim * sizeof(Element);
  }
  for (int token = 0; token < length; token += kTilePanels * kLanes) {
    const int panels = smaller(kTilePanels, ceil_div(length - token, kLanes));
    for (int p = 0; p < panels; ++p) {
      tile.panels[p] = reinterpret_cast<const std::byte*>(
          key_panel(call, call.first_position + token + p * kLanes, call.first_position + length,
                    static_cast<Element*>(call.key_panels) + p * kLanes * call.head_dim));
    }
    for_each_tile(call.row_count, [&](int first, int count) {
      for (int r = 0; r < count; ++r) tile.rows[r] = call.queries[first + r];
      tile.sums = {call.scores + first * kScoreStride + token, kScoreStride};
      multiply<kCacheDtype<Element>>(tile, count, panels);
    });
  }
}

template <class Element>
inline void weigh_values(const AttentionCall& call) {
  const auto* head = static_cast<const Element*>(call.head);
  const int run_tokens = smaller(call.block_tokens, kPieceTokens);
  ptrdiff_t run_offsets[kPieceTokens];
  for (int run = 0; run * run_tokens < call.lengths[call.row_count - 1]; ++run) {
    const int position = call.first_position + run * run_tokens;
    const int slot = call.block_tokens + (position & (call.block_tokens - 1));
    run_offsets[run] =
        (block_at<Element>(call, position) + slot * call.head_dim - head) * sizeof(Element);
  }
  Tile tile;
  tile.step = call.head_dim * sizeof(Element);
  tile.run_offsets = run_offsets;
  tile.run_shift = __builtin_ctz(run_tokens);
  tile.ahead = reinterpret_cast<uintptr_t>(call.scores);
  const Rows& values = call.result.values;

  for (int dim = 0; dim < call.head_dim; dim += kTilePanels * kLanes) {
    const int panels = smaller(kTilePanels, ceil_div(call.head_dim - dim, kLanes));
    for (int p = 0; p < panels; ++p) {
      tile.panels[p] = reinterpret_cast<const std::byte*>(head + dim + p * kLanes);
    }
    for_each_tile(call.row_count, [&](int first, int count) {
      // Rows leave the tile as their contexts end, so no masked value is ever multiplied.
      tile.end = 0;
      for (int row = first; row < first + count; ++row) {
        if (call.lengths[row] == tile.end) continue;
        tile.begin = tile.end;
        tile.end = call.lengths[row];
        const int left = first + count - row;
        for (int r = 0; r < left; ++r) tile.rows[r] = call.scores + (row + r) * kScoreStride;
        tile.sums = {values.data + row * values.stride + dim, values.stride};
        multiply<kCacheDtype<Element>>(tile, left, panels);
      }
    });
  }
}

// Multiplies each row's scores by the scales of an int8 cache's keys, or of its values.
inline void apply_scales(const AttentionCall& call, bool of_values) {
  const int length = call.lengths[call.row_count - 1], tokens = call.block_tokens;
  const int run_tokens = smaller(tokens, kPieceTokens);
  float scales[kPieceTokens];
  for (int first = 0; first < length; first += run_tokens) {
    const int position = call.first_position + first;
    const int8_t* end_of_values = block_at<int8_t>(call, position) + 2 * tokens * call.head_dim;
    const int slot = of_values * tokens + (position & (tokens - 1));
    __builtin_memcpy(scales + first, end_of_values + slot * sizeof(float),
                     run_tokens * sizeof(float));
  }
  for (int token = 0; token < length; token += kLanes) {
    const Vec factors = load_up_to(scales + token, length - token, 0);
    for (int row = 0; row < call.row_count; ++row) {
      float* scores = call.scores + row * kScoreStride + token;
      store(scores, load(scores) * factors);
    }
  }
}

template <class Element>
void attend_to(const AttentionCall& call) {
  constexpr bool kScaled = kCacheDtype<Element> == Dtype::kInt8;
  score_keys<Element>(call);
  if (kScaled) apply_scales(call, false);
  for (int row = 0; row < call.row_count; ++row) {
    float* scores = call.scores + row * kScoreStride;
    const float largest = maximum(scores, call.lengths[row]);
    call.result.maxima[row] = largest * call.scale;
    call.result.sums[row] = exponentiate(scores, largest, call.scale, call.lengths[row], scores);
  }
  if (kScaled) apply_scales(call, true);
  weigh_values<Element>(call);
}

void attend(const AttentionCall& call) {
  if (call.dtype == Dtype::kInt8) return attend_to<int8_t>(call);
  call.dtype == Dtype::kFloat16 ? attend_to<uint16_t>(call) : attend_to<float>(call);
}

void fold(const Partial& total, const Partial& piece, int row_count, int head_dim) {
  for (int first = 0; first < row_count; first += kLanes) {
    const Vec old_maxima = load(total.maxima + first), new_maxima = load(piece.maxima + first);
    const Vec maxima = max(old_maxima, new_maxima);
    const Vec keep = exp(old_maxima - maxima), take = exp(new_maxima - maxima);
    store(total.maxima + first, maxima);
    store(total.sums + first, fma(load(piece.sums + first), take, load(total.sums + first) * keep));

    float keeps[kLanes], takes[kLanes];
    store(keeps, keep);
    store(takes, take);
    for (int r = 0; r < smaller(kLanes, row_count - first); ++r) {
      float* to = total.values.data + (first + r) * total.values.stride;
      const float* from = piece.values.data + (first + r) * piece.values.stride;
      for (int d = 0; d < head_dim; d += kLanes) {
        store(to + d, fma(load(from + d), splat(takes[r]), load(to + d) * splat(keeps[r])));
      }
    }
  }
}

}  // namespace
}  // namespace tierline
