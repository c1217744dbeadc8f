#include "ops/paged_attention.h"

#include <algorithm>

#include "require.h"

namespace tierline {
namespace {

// Query rows that share one read of the keys and values: many, while that leaves tasks enough.
constexpr int kFewestTaskRows = 8 * kTileRows, kMostTaskRows = 32 * kTileRows;
// With fewer tasks than this for each thread, their pieces are shared out.
constexpr int kTasksPerThread = 4;
constexpr int kSharedPartialFloats = 4 << 20;

}  // namespace

PagedAttention::PagedAttention(const Workspace& workspace, const Heads& heads, int window)
    : kernels_(workspace.kernels),
      pass_(workspace.pass()),
      heads_(heads),
      window_(window),
      in_words_(workspace.attends_in_words()),
      task_tokens_(std::max(1, kMostTaskRows / heads_.group)),
      shared_partials_(1, kSharedPartialFloats) {
  require(!in_words_ || heads.size % 2 == 0, "16-bit attention needs heads of even size");
  const int rows = task_tokens_ * heads_.group;
  for (int thread = 0; thread < workspace.limits.threads; ++thread) {
    scratch_.push_back({Buffer(2, partial_size(rows)), Buffer(1, panel_floats(heads.size)),
                        Buffer(rows, word_floats(heads.size) + 1), std::vector<const float*>(rows),
                        std::vector<int32_t>(rows), std::vector<int32_t>(rows)});
  }
}

void PagedAttention::prepare(ThreadPool&, const Pass& pass) {
  tasks_.clear();
  const int even = pass.size() * heads_.kv / (kTasksPerThread * static_cast<int>(scratch_.size()));
  const int most_tokens = std::clamp(even, kFewestTaskRows / heads_.group, task_tokens_);
  const auto joins_the_last = [&](const Pass::Row& row) {
    const int start = window_start(row.position, window_);
    return row.continues && row.position % kPieceTokens != 0 &&
           (start == 0 || start % kPieceTokens != 0);
  };
  for (int first = 0, end; first < pass.size(); first = end) {
    end = first + 1;
    while (end < pass.size() && end - first < most_tokens && joins_the_last(pass.rows[end])) {
      ++end;
    }
    const Pass::Row& row = pass.rows[first];
    for (int head = 0; head < heads_.kv; ++head) {
      const int query = head * heads_.group - heads_.skipped;
      const Range queries{std::max(query, 0), std::min(query + heads_.group, heads_.queries)};
      tasks_.push_back({first, end - first, row.position, head, queries,
                        window_start(row.position, window_), 0});
    }
  }
  tokens_read_ = operations_ = 0;
  for (const Task& task : tasks_) {
    const int64_t context = task.context();
    tokens_read_ += context;
    operations_ += 2 * task.rows() * (2 * context - task.token_count + 1) * heads_.size;
  }
  // Costliest first, so that the threads finish together.
  std::ranges::stable_sort(tasks_, std::greater{},
                           [](const Task& task) { return int64_t{task.rows()} * task.context(); });

  shared_pieces_.clear();
  if (scratch_.size() == 1 || tasks_.size() >= kTasksPerThread * scratch_.size()) return;
  int64_t floats = 0;
  for (int index = 0; index < std::ssize(tasks_); ++index) {
    Task& task = tasks_[index];
    task.first_partial = static_cast<int>(floats);
    floats += int64_t{task.piece_count()} * partial_size(task.rows());
    if (floats > kSharedPartialFloats) return shared_pieces_.clear();
    for (int piece = 0; piece < task.piece_count(); ++piece) {
      shared_pieces_.push_back({index, piece});
    }
  }
  if (shared_pieces_.size() == tasks_.size()) shared_pieces_.clear();
}

Work PagedAttention::run(ThreadPool& pool, const Layer& layer) {
  const bool shared = !shared_pieces_.empty();
  if (shared) {
    const auto piece_at = [&](int item) {
      return item < 0
                 ? Piece{}
                 : piece_of(tasks_[shared_pieces_[item].task], shared_pieces_[item].piece, layer);
    };
    pool.share_in_order(static_cast<int>(shared_pieces_.size()),
                        [&](int item, int next, int thread) {
                          const auto [task, piece] = shared_pieces_[item];
                          find_queries(tasks_[task], layer, scratch_[thread]);
                          attend(tasks_[task], piece, piece_at(next), layer, scratch_[thread],
                                 shared_partial(tasks_[task], piece));
                        });
  }
  pool.share_in_order(static_cast<int>(tasks_.size()), [&](int item, int next_item, int thread) {
    Scratch& scratch = scratch_[thread];
    const Task& task = tasks_[item];
    const int rows = task.rows();
    if (!shared) find_queries(task, layer, scratch);
    const auto result_of = [&](int piece) {
      if (shared) return shared_partial(task, piece);
      const Partial result = partial_at(scratch.partials.row(piece == 0 ? 0 : 1), rows);
      const Piece next = piece + 1 < task.piece_count() ? piece_of(task, piece + 1, layer)
                         : next_item >= 0               ? piece_of(tasks_[next_item], 0, layer)
                                                        : Piece{};
      attend(task, piece, next, layer, scratch, result);
      return result;
    };
    const Partial total = result_of(0);
    for (int piece = 1; piece < task.piece_count(); ++piece) {
      kernels_.fold(total, result_of(piece), rows, heads_.size);
    }
    finish(task, total, layer);
  });
  return {tokens_read_ * static_cast<int64_t>(layer.cache.token_bytes()), operations_};
}

int PagedAttention::partial_size(int rows) const {
  return 2 * round_up(rows, kLanes) + rows * round_up(heads_.size, kLanes);
}

Partial PagedAttention::partial_at(float* memory, int rows) const {
  const int padded = round_up(rows, kLanes);
  const size_t stride = round_up(heads_.size, kLanes);
  return {memory, memory + padded, {memory + 2 * padded, stride}};
}

Partial PagedAttention::shared_partial(const Task& task, int piece) {
  const int rows = task.rows();
  return partial_at(shared_partials_.row(0) + task.first_partial + piece * partial_size(rows),
                    rows);
}

Piece PagedAttention::piece_of(const Task& task, int piece, const Layer& layer) const {
  // It is shortened only by whole blocks and vectors, so every position keeps its lane.
  const int cut = (task.start / kPieceTokens + piece) * kPieceTokens;
  const int unit = std::clamp(layer.cache.block_tokens, kLanes, kPieceTokens);
  const int first = std::max(cut, task.start / unit * unit);
  const int end = std::min(cut + kPieceTokens, task.position + task.token_count);
  const Table& table = pass_.rows[task.first_row].tables[layer.cache.table];
  return {layer.cache.head(0, task.kv_head), pass_.blocks + table.start, first, end - first,
          table.first_block};
}

void PagedAttention::find_queries(const Task& task, const Layer& layer, Scratch& scratch) const {
  const int size = heads_.size;
  for (int token = 0, row = 0; token < task.token_count; ++token) {
    for (int head = task.queries.begin; head < task.queries.end; ++head, ++row) {
      const float* query = layer.input.row(task.first_row + token) + head * size;
      float* words = scratch.query_words.row(row);
      scratch.queries[row] = in_words_ ? words : query;
      if (!in_words_) continue;
      words[word_floats(size)] =
          kernels_.quantize_words(query, size, size, reinterpret_cast<int16_t*>(words));
    }
  }
}

void PagedAttention::attend(const Task& task, int piece, const Piece& next, const Layer& layer,
                            Scratch& scratch, const Partial& result) const {
  const Piece seen = piece_of(task, piece, layer);
  int rows = 0;
  for (int token = 0; token < task.token_count; ++token) {
    const int position = task.position + token;
    for (int head = task.queries.begin; head < task.queries.end; ++head, ++rows) {
      scratch.starts[rows] = std::max(0, window_start(position, window_) - seen.first_position);
      scratch.lengths[rows] = std::min(seen.length, position + 1 - seen.first_position);
    }
  }
  const auto kernel = in_words_ ? kernels_.attend_in_words : kernels_.attend;
  kernel({.queries = scratch.queries.data(),
          .lengths = scratch.lengths.data(),
          .row_count = rows,
          .head_dim = heads_.size,
          .scale = layer.scale * layer.cache.restoring(layer.cache.key_scale),
          .dtype = layer.cache.dtype,
          .piece = seen,
          .next = next,
          .block_stride = layer.cache.block_bytes,
          .block_tokens = layer.cache.block_tokens,
          .panels = scratch.panels.row(0),
          .result = result,
          .starts = scratch.starts.data(),
          .score_cap = layer.score_cap,
          .keys_are_values = layer.cache.keys_are_values});
}

void PagedAttention::finish(const Task& task, const Partial& total, const Layer& layer) const {
  const int size = heads_.size, heads = task.queries.size();
  const float restoring = layer.cache.restoring(layer.cache.value_scale);
  for (int row = 0; row < task.rows(); ++row) {
    const int head = task.queries.begin + row % heads, token = task.first_row + row / heads;
    float* to = layer.output.row(token) + layer.first_column + head * size;
    float sum = total.sums[row], sink;
    if (layer.sinks)
      sum += kernels_.exponentiate(layer.sinks + head, total.maxima[row], 1, 1, &sink);
    kernels_.scale(total.values.data + row * total.values.stride, restoring / sum, size, to);
    if (layer.first_gate == 0) continue;
    const float* gates = layer.input.row(token) + layer.first_gate + head * size;
    kernels_.activate(gates, {Curve::kSigmoid}, to, size, to);
  }
}

}  // namespace tierline
