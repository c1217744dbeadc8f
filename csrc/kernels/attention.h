// Floating-point attention over one piece of a paged context, the same for prompts and generation.
#pragma once

#include "kernels/cached_piece.h"
#include "kernels/rowwise.h"
#include "kernels/tile.h"

namespace tierline {
namespace {

// For more rows than this, it pays to widen a piece to floats once for all their tiles.
constexpr int kInPlaceRows = 3 * kTileRows;

// Rows go through scores, softmax and values a tile at a time.
template <Dtype kDtype, bool kWidened>
class PieceAttention {
 public:
  explicit PieceAttention(const AttentionCall& call) : call_(call) {}

  void run() {
    find_keys();
    call_.keys_are_values ? turn_keys_into_values() : find_values();
    if (kDtype == Dtype::kInt8) piece_.gather_scales(key_scales_, value_scales_);
    for_each_tile(call_.row_count, [&](int first, int count) {
      score(first, count);
      soften(first, count);
      weigh(first, count);
    });
  }

 private:
  static constexpr ptrdiff_t kBytes = element_bytes(kDtype), kPanelRowBytes = kLanes * kBytes;
  static constexpr Dtype kPanelDtype = kWidened ? Dtype::kFloat32 : kDtype;

  float* wide_values(int dim) const { return call_.panels + (size_ + dim) * kPieceTokens; }

  void find_keys() {
    for (int token = 0; token < length_; token += kLanes) {
      float* wide = call_.panels + token * size_;
      auto* spare = reinterpret_cast<std::byte*>(wide);
      const std::byte* panel = piece_.key_panel(token, spare);
      // Backwards, since a gathered panel is widened in place.
      for (int d = size_ - 1; kWidened && d >= 0; --d) {
        store(wide + d * kLanes, load_panel_row<kDtype>(panel + d * kPanelRowBytes));
      }
      key_panels_[token / kLanes] = kWidened ? spare : panel;
    }
  }

  void find_values() {
    for (int first = 0, run = 0; first < length_; first += piece_.run_tokens, ++run) {
      const std::byte* from = piece_.values(first);
      runs_[run] = piece_.run_at(first);
      for (int token = first; kWidened && token < smaller(first + piece_.run_tokens, length_);
           ++token, from += piece_.row_bytes) {
        for (int dim = 0; dim < size_; dim += kLanes) {
          store(wide_values(dim) + token * kLanes, load_panel_row<kDtype>(from + dim * kBytes));
        }
      }
    }
  }

  // From the widened keys. Past the last dimension it reads on into scratch, and that is discarded.
  void turn_keys_into_values() {
    for (int token = 0; kWidened && token < length_; token += kLanes) {
      for (int dim = 0; dim < size_; dim += kLanes) {
        const float* keys = call_.panels + token * size_ + dim * kLanes;
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(keys + i * kLanes);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) store(wide_values(dim) + (token + i) * kLanes, square[i]);
      }
    }
  }

  // Each tile of a widened piece fetches a panel of the next piece's keys or values.
  void fetch_ahead(Tile& tile) {
    const int token = fetched_ / 2 * kLanes;
    const bool left = token < call_.next.length;
    const void* from = left
                           ? piece_.keys(call_.next, token) + fetched_++ % 2 * piece_.keys_to_values
                           : tile.panels[0];
    tile.ahead = address_of(from) - kPanelRowBytes;
    tile.ahead_step = left ? kPanelRowBytes : 0;
  }

  // Lanes past a row's length get scores from stale keys; nothing reads them.
  void score(int first, int count) {
    const int panels = ceil_div(call_.lengths[first + count - 1], kLanes);
    Tile tile;
    tile.end = size_;
    tile.distance = piece_.keys_to_values;
    for (int r = 0; r < count; ++r) tile.rows[r] = call_.queries[first + r];
    for (int done = 0; done < panels; done += kTilePanels) {
      const int at_once = smaller(kTilePanels, panels - done);
      for (int p = 0; p < at_once; ++p) tile.panels[p] = key_panels_[done + p];
      tile.sums = {scores_[0] + done * kLanes, kScoreStride};
      if (kWidened) fetch_ahead(tile);
      multiply<kPanelDtype, kWidened ? Walk::kShared : Walk::kStreaming>(tile, count, at_once);
    }
  }

  static void apply_scales(const float* scales, int length, float* scores) {
    for (int i = 0; kDtype == Dtype::kInt8 && i < length; i += kLanes) {
      store(scores + i, load(scores + i) * load_up_to(scales + i, length - i, 0));
    }
  }

  void soften(int first, int count) {
    const int32_t* lengths = call_.lengths + first;
    const float cap = call_.score_cap, scale = cap > 0 ? cap : call_.scale;
    float largest[kTileRows];
    for (int r = 0; r < count; ++r) {
      apply_scales(key_scales_, lengths[r], scores_[r]);
      if (cap > 0) cap_scores(scores_[r], lengths[r], call_.scale / cap);
      piece_.hide_before_window(first + r, scores_[r]);
      largest[r] = maximum(scores_[r], lengths[r]);
    }
    for (int r = 0; r < count; ++r) {
      call_.result.maxima[first + r] = largest[r] * scale;
      call_.result.sums[first + r] =
          exponentiate(scores_[r], largest[r], scale, lengths[r], scores_[r]);
      apply_scales(value_scales_, lengths[r], scores_[r]);
    }
  }

  void weigh(int first, int count) {
    const Rows& sums = call_.result.values;
    Tile tile;
    tile.runs = runs_;
    tile.run_shift = __builtin_ctz(piece_.run_tokens);
    tile.step = piece_.row_bytes;
    tile.ahead = address_of(scores_);
    for (int dim = 0; dim < size_; dim += kTilePanels * kLanes) {
      const int panels = smaller(kTilePanels, ceil_div(size_ - dim, kLanes));
      for (int p = 0, column = dim; p < panels; ++p, column += kLanes) {
        tile.panels[p] = kWidened ? reinterpret_cast<std::byte*>(wide_values(column))
                                  : call_.piece.head + column * kBytes;
      }
      // Rows leave the tile as their contexts end, so no stale value is ever multiplied. The
      // values before a later row's window are real, and its weights of zero change no bit.
      const int start = tile.end = piece_.start_of(first);
      for (int row = 0; row < count; ++row) {
        if (call_.lengths[first + row] == tile.end) continue;
        tile.begin = tile.end;
        tile.end = call_.lengths[first + row];
        tile.continues = tile.begin > start;
        for (int r = row; r < count; ++r) tile.rows[r - row] = scores_[r];
        tile.sums = {sums.data + (first + row) * sums.stride + dim, sums.stride};
        multiply<kPanelDtype, kWidened ? Walk::kShared : Walk::kRuns>(tile, count - row, panels);
      }
    }
  }

  static constexpr int kScoreStride = kPieceTokens + kLanes;
  const AttentionCall& call_;
  const CachedPiece<kDtype> piece_{call_};
  const int length_ = call_.piece.length, size_ = call_.head_dim;
  int fetched_ = 0;
  const std::byte* key_panels_[kPieceTokens / kLanes];
  Run runs_[kPieceTokens];
  float key_scales_[kPieceTokens], value_scales_[kPieceTokens];
  alignas(kLineBytes) float scores_[kTileRows][kScoreStride];
};

template <Dtype kDtype>
void attend_to(const AttentionCall& call) {
  if (call.row_count > kInPlaceRows || call.keys_are_values)
    return PieceAttention<kDtype, true>(call).run();
  PieceAttention<kDtype, false>(call).run();
}

void attend(const AttentionCall& call) {
  if (call.dtype == Dtype::kInt8) return attend_to<Dtype::kInt8>(call);
  if (call.dtype == Dtype::kFloat8) return attend_to<Dtype::kFloat8>(call);
  call.dtype == Dtype::kFloat16 ? attend_to<Dtype::kFloat16>(call)
                                : attend_to<Dtype::kFloat32>(call);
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
