#include "ops/experts.h"

#include <algorithm>
#include <utility>

#include "ops/linear.h"

namespace tierline {

ExpertMixer::ExpertMixer(const Kernels& kernels, const Program& program, int pass_rows,
                         int chunk_rows)
    : ExpertMixer(kernels, largest_sizes(program), program.experts_per_token, pass_rows,
                  std::min(chunk_rows, pass_rows)) {}

ExpertMixer::ExpertMixer(const Kernels& kernels, Sizes sizes, int per_token, int pass_rows,
                         int chunk_rows)
    : kernels_(kernels),
      per_token_(per_token),
      chunk_rows_(chunk_rows),
      choices_(pass_rows * per_token),
      slot_rows_(chunk_rows * per_token),
      next_slot_(sizes.experts),
      inner_(chunk_rows * per_token, sizes.inner),
      results_(chunk_rows * per_token, sizes.hidden) {
  batches_.reserve(sizes.experts);
}

ExpertMixer::Sizes ExpertMixer::largest_sizes(const Program& program) {
  Sizes sizes;
  for (const Operation& op : program.body) {
    if (const auto* experts = std::get_if<Experts>(&op)) {
      sizes.experts = std::max(sizes.experts, static_cast<int>(experts->down.size()));
      sizes.inner = std::max(sizes.inner, experts->down.front().inputs);
      sizes.hidden = std::max(sizes.hidden, experts->down.front().outputs);
    }
  }
  return sizes;
}

void ExpertMixer::route(Worker& worker, const Route& op, const Buffer& logits, int rows) {
  const int experts = logits.width();
  worker.share_rows(rows, [&](int row) {
    float* weights = logits.row(row);
    const float all =
        kernels_.exponentiate(weights, kernels_.maximum(weights, experts), 1, experts, weights);
    const std::span chosen(choices_.data() + row * per_token_, per_token_);
    float kept = 0;
    for (Choice& choice : chosen) {
      float* best = std::max_element(weights, weights + experts);
      choice = {static_cast<int>(best - weights), std::exchange(*best, -1.0f), 0};
      kept += choice.weight;
    }
    for (Choice& choice : chosen) choice.weight /= op.renormalise ? kept : all;
  });
}

void ExpertMixer::run(Worker& worker, const Experts& op, const Buffer& input, const Buffer& output,
                      int rows) {
  for (int first = 0; first < rows; first += chunk_rows_) {
    const int count = std::min(chunk_rows_, rows - first);
    worker.share(1, [&](int) { group_by_expert(first, first + count); });
    multiply(worker, op.gate_up, Epilogue::kGate, input.rows(), slot_rows_.data(), inner_.rows());
    multiply(worker, op.down, Epilogue::kStore, inner_.rows(), nullptr, results_.rows());
    worker.share_rows(count, [&](int row) {
      combine(first + row, op.scale, output.row(first + row), output.width());
    });
  }
}

void ExpertMixer::group_by_expert(int first_row, int end_row) {
  const int begin = first_row * per_token_, end = end_row * per_token_;
  std::ranges::fill(next_slot_, 0);
  for (int i = begin; i < end; ++i) ++next_slot_[choices_[i].expert];
  batches_.clear();
  for (int expert = 0, slot = 0; expert < std::ssize(next_slot_); ++expert) {
    const int count = std::exchange(next_slot_[expert], slot);
    if (count > 0) batches_.push_back({expert, slot, count});
    slot += count;
  }
  for (int i = begin; i < end; ++i) {
    choices_[i].slot = next_slot_[choices_[i].expert]++;
    slot_rows_[choices_[i].slot] = i / per_token_;
  }
}

void ExpertMixer::multiply(Worker& worker, const std::vector<Matrix>& weights, Epilogue epilogue,
                           Rows input, const int32_t* input_rows, Rows output) const {
  const PanelGroups groups(weights.front(), epilogue, 1);
  worker.share(static_cast<int>(batches_.size()) * groups.count(), [&](int item) {
    const Batch& batch = batches_[item / groups.count()];
    LinearCall call{weights[batch.expert], nullptr,     epilogue, 1, input, input_rows, output,
                    batch.first_slot,      batch.count, 0,        0};
    groups.select(item % groups.count(), call);
    kernels_.linear(call);
  });
}

void ExpertMixer::combine(int row, float scale, float* output, int width) const {
  const Choice* chosen = choices_.data() + row * per_token_;
  float* sum = results_.row(chosen[0].slot);
  for (int i = 0; i < width; ++i) sum[i] *= chosen[0].weight;
  for (const Choice& choice : std::span(chosen + 1, per_token_ - 1)) {
    const float* result = results_.row(choice.slot);
    const float weight = choice.weight;
    for (int i = 0; i < width; ++i) sum[i] += result[i] * weight;
  }
  for (int i = 0; i < width; ++i) output[i] += sum[i] * scale;
}

}  // namespace tierline
