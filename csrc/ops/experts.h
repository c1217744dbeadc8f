// Routes rows to experts and runs them.
#pragma once

#include <vector>

#include "buffer.h"
#include "ops/exchange.h"
#include "ops/quantized_input.h"
#include "profile.h"
#include "program.h"
#include "thread_pool.h"

namespace tierline {

// No row is dropped, ties go to the lower expert, and a row's results are added in order of weight.
class ExpertMixer {
 public:
  // At most `chunk_rows` rows go through the experts at once.
  ExpertMixer(const Kernels& kernels, const Program& program, Exchanger& exchanger, int pass_rows,
              int chunk_rows);

  // Overwrites the logits.
  void route(Worker& worker, const Route& op, const Buffer& logits, int rows);
  // Reads all `rows` of the input, and adds to the `own` rows of the output.
  Work run(Worker& worker, const Experts& op, const Buffer& input, const Buffer& output, int rows,
           Range own);

 private:
  struct Sizes {
    int experts = 0, inner = 0, hidden = 0;
  };
  struct Choice {
    int expert;
    float weight;
    int slot;  // its row in inner_ and results_
  };
  // The slots of one of this rank's experts, which are numbered from 0.
  struct Batch {
    int expert, first_slot, count;
  };

  ExpertMixer(const Kernels& kernels, Exchanger& exchanger, Sizes sizes, int per_token,
              int pass_rows, int chunk_rows);
  static Sizes largest_sizes(const Program& program);
  void group_by_expert(const Experts& op, int first_row, int end_row);
  void multiply(Worker& worker, const std::vector<Matrix>& weights, Epilogue epilogue, Rows input,
                const int32_t* input_rows, Rows output) const;
  void combine(int row, float scale, float* output, Range columns) const;

  const Kernels& kernels_;
  Exchanger& exchanger_;
  const int per_token_;
  const int chunk_rows_;
  std::vector<Choice> choices_;  // [row][per_token_]
  std::vector<int32_t> slot_rows_;
  std::vector<int> end_slots_;  // by expert
  std::vector<Batch> batches_;
  Buffer inner_, results_;
  QuantizedInput quantized_;
};

}  // namespace tierline
