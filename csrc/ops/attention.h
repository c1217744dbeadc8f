// Divides a pass's attention among threads.
#pragma once

#include <vector>

#include "buffer.h"
#include "kv_cache.h"
#include "pass.h"
#include "profile.h"
#include "program.h"
#include "thread_pool.h"

namespace tierline {

// Each piece of a context is attended on its own and the pieces are folded in order, so it makes no
// difference whether one thread takes them all or several share them.
class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, const Program& program, const KvCache& cache, int threads);

  // Lays out the pass's work, which all layers share. Called outside the pool.
  void prepare(const Pass& pass);
  void run(Worker& worker, const Attention& op, const Buffer& heads, const Buffer& output);
  Work work() const { return work_; }  // of one layer

 private:
  // Consecutive tokens of one request, all in the same piece, and one of their KV heads.
  struct Task {
    int first_row, token_count, position, kv_head;
    Range queries;  // this rank's query heads that read it
    const int32_t* blocks;
    int first_partial;  // where its pieces' results go, when pieces are shared out

    int rows() const { return token_count * queries.size(); }
    int piece_count() const { return position / kPieceTokens + 1; }
  };
  struct SharedPiece {
    int task, piece;
  };
  struct Scratch {
    Buffer partials, panels;
    std::vector<const float*> queries;
    std::vector<int32_t> lengths;
  };

  int partial_size(int rows) const;
  Partial partial_at(float* memory, int rows) const;
  Partial shared_partial(const Task& task, int piece);
  Piece piece_of(const Task& task, int piece, const Attention& op) const;
  void attend(const Task& task, int piece, const Piece& next, const Attention& op,
              const Buffer& heads, Scratch& scratch, const Partial& result) const;
  void finish(const Task& task, const Partial& total, const Buffer& output, int first_column) const;

  const Kernels& kernels_;
  const Program& program_;
  const KvCache& cache_;
  const int group_;        // the most query heads to a KV head
  const int task_tokens_;  // the most tokens in a task
  std::vector<Scratch> scratch_;
  std::vector<Task> tasks_;
  std::vector<SharedPiece> shared_pieces_;  // empty while there are tasks enough for the threads
  Buffer shared_partials_;
  Work work_;
};

}  // namespace tierline
