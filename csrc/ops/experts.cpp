#include "ops/experts.h"

#include <algorithm>
#include <utility>

#include "ops/linear.h"

namespace tierline {

ExpertMixer::ExpertMixer(const Kernels& kernels, const Program& program, Exchanger& exchanger,
                         int pass_rows, int chunk_rows)
    : ExpertMixer(kernels, exchanger, largest_sizes(program), program.experts_per_token, pass_rows,
                  std::min(chunk_rows, pass_rows)) {}

ExpertMixer::ExpertMixer(const Kernels& kernels, Exchanger& exchanger, Sizes sizes, int per_token,
                         int pass_rows, int chunk_rows)
    : kernels_(kernels),
      exchanger_(exchanger),
      per_token_(per_token),
      chunk_rows_(chunk_rows),
      choices_(pass_rows * per_token),
      slot_rows_(chunk_rows * per_token),
      end_slots_(sizes.experts),
      inner_(chunk_rows * per_token, sizes.inner),
      results_(chunk_rows * per_token, sizes.hidden),
      quantized_(kernels, std::max(pass_rows, chunk_rows * per_token),
                 std::max(sizes.inner, sizes.hidden)) {
  batches_.reserve(sizes.experts);
}

ExpertMixer::Sizes ExpertMixer::largest_sizes(const Program& program) {
  Sizes sizes;
  for (const Operation& op : program.body) {
    if (const auto* route = std::get_if<Route>(&op)) {
      sizes.experts = std::max(sizes.experts, program.buffer_widths[route->input]);
    } else if (const auto* experts = std::get_if<Experts>(&op)) {
      sizes.inner = std::max(sizes.inner, experts->down.front().inputs);
      sizes.hidden = std::max(sizes.hidden, program.buffer_widths[experts->output]);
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

Work ExpertMixer::run(Worker& worker, const Experts& op, const Buffer& input, const Buffer& output,
                      int rows, Range own) {
  const ExpertShard& shard = op.shard;
  const Exchanger::FindRows slots_of = [this](Range experts, std::vector<int>& slots) {
    const int first = experts.begin > 0 ? end_slots_[experts.begin - 1] : 0;
    for (int slot = first; slot < end_slots_[experts.end - 1]; ++slot) slots.push_back(slot);
  };
  Work work;
  for (int first = 0; first < rows; first += chunk_rows_) {
    const int end = std::min(first + chunk_rows_, rows);
    worker.alone([&] { group_by_expert(op, first, end); });
    Range slots{batches_.empty() ? 0 : batches_.front().first_slot, 0};
    for (const Batch& batch : batches_) {
      slots.end = batch.first_slot + batch.count;
      work += Work::of_product(op.gate_up[batch.expert], batch.count);
      work += Work::of_product(op.down[batch.expert], batch.count);
    }
    multiply(worker, op.gate_up, Epilogue::kGate,
             quantized_.prepare(worker, op.gate_up[0], input.rows(), {first, end}),
             slot_rows_.data(), inner_.rows(shard.first_inner));
    exchanger_.run(worker, shard.inner_routes, inner_, inner_, slots_of);
    multiply(worker, op.down, Epilogue::kStore,
             quantized_.prepare(worker, op.down[0], inner_.rows(), slots), nullptr,
             results_.rows(shard.first_output));
    exchanger_.run(worker, shard.output_routes, results_, results_, slots_of);
    const Range added{std::max(first, own.begin), std::min(end, own.end)};
    worker.share_rows(std::max(0, added.size()), [&](int row) {
      combine(added.begin + row, op.scale, output.row(added.begin + row), shard.columns);
    });
  }
  return work;
}

void ExpertMixer::group_by_expert(const Experts& op, int first_row, int end_row) {
  const int begin = first_row * per_token_, end = end_row * per_token_;
  std::ranges::fill(end_slots_, 0);
  for (int i = begin; i < end; ++i) ++end_slots_[choices_[i].expert];
  batches_.clear();
  for (int expert = 0, slot = 0; expert < std::ssize(end_slots_); ++expert) {
    const int count = std::exchange(end_slots_[expert], slot), own = expert - op.shard.first_expert;
    if (count > 0 && own >= 0 && own < std::ssize(op.down)) batches_.push_back({own, slot, count});
    slot += count;
  }
  for (int i = begin; i < end; ++i) {
    choices_[i].slot = end_slots_[choices_[i].expert]++;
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
    call.scratch = worker.scratch();
    groups.select(item % groups.count(), call);
    kernels_.multiply(call);
  });
}

void ExpertMixer::combine(int row, float scale, float* output, Range columns) const {
  const Choice* chosen = choices_.data() + row * per_token_;
  const auto result = [&](int i) { return results_.row(chosen[i].slot) + columns.begin; };
  float* sum = result(0);
  kernels_.scale(sum, chosen[0].weight, columns.size(), sum);
  for (int i = 1; i < per_token_; ++i) {
    kernels_.add_scaled(result(i), chosen[i].weight, columns.size(), sum);
  }
  kernels_.add_scaled(sum, scale, columns.size(), output + columns.begin);
}

}  // namespace tierline
