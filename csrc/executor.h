// Runs a Program, a whole step in one call.
#pragma once

#include <mutex>
#include <stdexcept>
#include <vector>

#include "buffer.h"
#include "kv_cache.h"
#include "ops/attention.h"
#include "ops/exchange.h"
#include "ops/experts.h"
#include "ops/quantized_input.h"
#include "ops/rope.h"
#include "pass.h"
#include "profile.h"
#include "program.h"
#include "sampler.h"
#include "step.h"
#include "thread_pool.h"

namespace tierline {

// None of these changes a result.
struct Limits {
  int threads;
  int pass_rows;    // rows in the body at once
  int head_rows;    // rows of logits at once
  int expert_rows;  // rows in the experts at once
};

struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the executor was cancelled") {}
};

class Executor {
 public:
  Executor(const Kernels& kernels, Program program, KvCache cache, Limits limits,
           Transport* transport = nullptr);

  // One outcome for each draw. Every rank of a pipeline stage must run the same step, and the other
  // stages the same tokens.
  std::vector<Outcome> run(const Step& step);

  // Makes the running step, and every later one, throw Cancelled. Safe from any thread.
  void cancel() { pool_.cancel(); }

  // What each operation of the body and the head, and then sampling, has cost since the last call.
  // Nothing is measured before the first.
  std::vector<Cost> take_profile();

 private:
  void run_body(bool has_draws);
  void run_head(const Step& step, int first_row, size_t first_draw, std::span<Outcome> outcomes);
  void walk(Worker& worker, std::span<const Operation> operations, size_t first_entry, int rows);
  void draw_row(Worker& worker, const Step& step, size_t index, int row, Outcome& outcome);
  Range own(int rows) const { return program_.shard.cut(program_.shard.rows, rows); }
  template <class Visit>
  void share_own_rows(Worker& worker, int rows, Visit visit) const;

  void apply(Worker& worker, const Embed& op, int rows);
  void apply(Worker& worker, const Norm& op, int rows);
  Work apply(Worker& worker, const Linear& op, int rows);
  void apply(Worker& worker, const RopeStore& op, int rows);
  Work apply(Worker& worker, const Attention& op, int rows);
  void apply(Worker& worker, const Route& op, int rows);
  Work apply(Worker& worker, const Experts& op, int rows);
  void apply(Worker& worker, const Exchange& op, int rows);
  void apply(Worker& worker, const SelectRows& op, int rows);

  const Kernels& kernels_;
  const Program program_;
  const KvCache cache_;
  const Limits limits_;
  std::vector<Buffer> buffers_;
  ThreadPool pool_;
  Exchanger exchanger_;
  Rope rope_;
  PagedAttention attention_;
  ExpertMixer experts_;
  QuantizedInput quantized_;
  Profile profile_;
  std::vector<Sampler> samplers_;  // by thread
  Pass pass_;
  std::vector<int> selected_rows_;
  std::vector<size_t> first_adjustments_;  // by draw
  std::mutex running_;
};

}  // namespace tierline
