#include "ops/attention.h"

#include <algorithm>

namespace tierline {
namespace {

// Query rows that share one read of the keys and values: many, while that leaves tasks enough.
constexpr int kFewestTaskRows = 8 * kTileRows, kMostTaskRows = 32 * kTileRows;
// With fewer tasks than this for each thread, their pieces are shared out.
constexpr int kTasksPerThread = 4;
constexpr int kSharedPartialFloats = 4 << 20;

}  // namespace

PagedAttention::PagedAttention(const Kernels& kernels, const Program& program, const KvCache& cache,
                               int threads)
    : kernels_(kernels),
      program_(program),
      cache_(cache),
      group_(program.query_group(cache.kv_heads)),
      task_tokens_(std::max(1, kMostTaskRows / group_)),
      shared_partials_(1, kSharedPartialFloats) {
  const int rows = task_tokens_ * group_;
  for (int thread = 0; thread < threads; ++thread) {
    scratch_.push_back({Buffer(2, partial_size(rows)), Buffer(1, panel_floats(cache.head_dim)),
                        std::vector<const float*>(rows), std::vector<int32_t>(rows)});
  }
}

void PagedAttention::prepare(const Pass& pass) {
  tasks_.clear();
  const int even =
      pass.size() * cache_.kv_heads / (kTasksPerThread * static_cast<int>(scratch_.size()));
  const int most_tokens = std::clamp(even, kFewestTaskRows / group_, task_tokens_);
  for (int first = 0, end; first < pass.size(); first = end) {
    end = first + 1;
    while (end < pass.size() && end - first < most_tokens && pass.rows[end].continues &&
           pass.rows[end].position % kPieceTokens != 0) {
      ++end;
    }
    const Pass::Row& row = pass.rows[first];
    for (int head = 0; head < cache_.kv_heads; ++head) {
      const int query = head * group_ - program_.shard.skipped_queries;
      const Range queries{std::max(query, 0), std::min(query + group_, program_.query_heads)};
      tasks_.push_back({first, end - first, row.position, head, queries, row.blocks, 0});
    }
  }
  work_ = {};
  for (const Task& task : tasks_) {
    const int64_t context = task.position + task.token_count;
    work_ += {context * static_cast<int64_t>(cache_.token_bytes()),
              2 * task.rows() * (context + task.position + 1) * cache_.head_dim};
  }
  // Costliest first, so that the threads finish together.
  std::ranges::stable_sort(tasks_, std::greater{}, [](const Task& task) {
    return int64_t{task.rows()} * (task.position + task.token_count);
  });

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

void PagedAttention::run(Worker& worker, const Attention& op, const Buffer& heads,
                         const Buffer& output) {
  Scratch& scratch = scratch_[worker.index()];
  const bool shared = !shared_pieces_.empty();
  if (shared) {
    worker.share_in_order(static_cast<int>(shared_pieces_.size()), [&](int item) {
      const auto [task, piece] = shared_pieces_[item];
      attend(tasks_[task], piece, {}, op, heads, scratch, shared_partial(tasks_[task], piece));
    });
  }
  worker.share_looking_ahead(static_cast<int>(tasks_.size()), [&](int item, int next_item) {
    const Task& task = tasks_[item];
    const int rows = task.rows();
    const auto result_of = [&](int piece) {
      if (shared) return shared_partial(task, piece);
      const Partial result = partial_at(scratch.partials.row(piece == 0 ? 0 : 1), rows);
      const Piece next = piece + 1 < task.piece_count() ? piece_of(task, piece + 1, op)
                         : next_item >= 0               ? piece_of(tasks_[next_item], 0, op)
                                                        : Piece{};
      attend(task, piece, next, op, heads, scratch, result);
      return result;
    };
    const Partial total = result_of(0);
    for (int piece = 1; piece < task.piece_count(); ++piece) {
      kernels_.fold(total, result_of(piece), rows, cache_.head_dim);
    }
    finish(task, total, output, op.first_column);
  });
}

int PagedAttention::partial_size(int rows) const {
  return 2 * round_up(rows, kLanes) + rows * round_up(cache_.head_dim, kLanes);
}

Partial PagedAttention::partial_at(float* memory, int rows) const {
  const int padded = round_up(rows, kLanes);
  const size_t stride = round_up(cache_.head_dim, kLanes);
  return {memory, memory + padded, {memory + 2 * padded, stride}};
}

Partial PagedAttention::shared_partial(const Task& task, int piece) {
  const int rows = task.rows();
  return partial_at(shared_partials_.row(0) + task.first_partial + piece * partial_size(rows),
                    rows);
}

Piece PagedAttention::piece_of(const Task& task, int piece, const Attention& op) const {
  const int first = piece * kPieceTokens;
  return {cache_.head(0, op.layer, task.kv_head), task.blocks, first,
          std::min(kPieceTokens, task.position + task.token_count - first)};
}

void PagedAttention::attend(const Task& task, int piece, const Piece& next, const Attention& op,
                            const Buffer& heads, Scratch& scratch, const Partial& result) const {
  const int first_position = piece * kPieceTokens;
  int rows = 0;
  for (int token = 0; token < task.token_count; ++token) {
    for (int head = task.queries.begin; head < task.queries.end; ++head, ++rows) {
      scratch.queries[rows] = heads.row(task.first_row + token) + head * cache_.head_dim;
      scratch.lengths[rows] = std::min(kPieceTokens, task.position + token + 1 - first_position);
    }
  }
  kernels_.attend({.queries = scratch.queries.data(),
                   .lengths = scratch.lengths.data(),
                   .row_count = rows,
                   .head_dim = cache_.head_dim,
                   .scale = op.scale,
                   .dtype = cache_.dtype,
                   .piece = piece_of(task, piece, op),
                   .next = next,
                   .block_stride = cache_.block_bytes(),
                   .block_tokens = cache_.block_tokens,
                   .panels = scratch.panels.row(0),
                   .result = result});
}

void PagedAttention::finish(const Task& task, const Partial& total, const Buffer& output,
                            int first_column) const {
  const int size = cache_.head_dim, heads = task.queries.size();
  for (int row = 0; row < task.rows(); ++row) {
    const int head = task.queries.begin + row % heads;
    float* to = output.row(task.first_row + row / heads) + first_column + head * size;
    const float* from = total.values.data + row * total.values.stride;
    kernels_.scale(from, 1 / total.sums[row], size, to);
  }
}

}  // namespace tierline
