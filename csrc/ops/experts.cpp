// Routes rows to experts and runs them.
#include <algorithm>

#include "operation.h"
#include "ops/expert_slots.h"
#include "ops/product.h"
#include "ops/quantized_input.h"
#include "ops/router.h"

namespace tierline {
namespace {

// One linear layer of each of this rank's experts.
struct Layers {
  Layers(const Value& weights, const Value& bias_list, Epilogue how, Activation function)
      : epilogue(how), activation(function) {
    for (const Value& item : weights.items()) matrices.push_back(item.matrix());
    require(!matrices.empty(), "there are no experts");
    for (const Matrix& other : matrices) {
      require(other.outputs == first().outputs && other.inputs == first().inputs,
              "the experts differ in size");
      require(is_quantized(other.dtype) == is_quantized(first().dtype),
              "the experts differ in quantisation");
      share_inputs &= InputForm::of(other) == InputForm::of(first());
    }
    for (const Value& item : bias_list.items()) biases.push_back(item.floats(first().outputs));
    require(biases.empty() || biases.size() == matrices.size(), "some experts lack a bias");
    biases.resize(matrices.size());
  }

  const Matrix& first() const { return matrices.front(); }
  const Matrix& widest() const { return *std::ranges::max_element(matrices, {}, input_floats); }

  std::vector<Matrix> matrices;
  std::vector<const float*> biases;
  Epilogue epilogue;
  Activation activation;
  bool share_inputs = true;  // whether a row is prepared once for them all
};

// No row is dropped, and a row's results are added in the order in which its experts were chosen.
class Experts : public Operation {
 public:
  Experts(const Value& record, Workspace& workspace)
      : workspace_(workspace),
        input_(workspace.buffer(record["input"])),
        logits_(workspace.buffer(record["logits"])),
        output_(workspace.buffer(record["output"])),
        gate_up_(record["gate_up"], record["gate_up_biases"],
                 record["gated"].integer() ? Epilogue::kGate : Epilogue::kStore,
                 read_activation(record["activation"])),
        down_(record["down"], record["down_biases"], Epilogue::kStore, {}),
        router_(workspace.kernels, record, logits_.width()),
        epilogue_(read_epilogue(record["epilogue"])),
        scale_(record["scale"].number()),
        slots_(workspace.shared<ExpertSlots>(ExpertSlots::Sizes{
            logits_.width(), router_.experts_per_token(), down_.first().inputs, output_.width()})),
        quantized_(workspace.shared<QuantizedInput>()) {
    read_shard(record["shard"]);
    require(&input_ != &output_ && epilogue_ != Epilogue::kGate, "it cannot write such an output");
    check_product(gate_up_.first(), gate_up_.epilogue, gate_up_.activation, input_.width(),
                  first_inner_, slots_.inner.width());
    check_product(down_.first(), Epilogue::kStore, {}, slots_.inner.width(), first_output_,
                  output_.width());
    const int slots = slots_.chunk_rows * router_.experts_per_token();
    quantized_.reserve(gate_up_.widest(),
                       gate_up_.share_inputs ? workspace.limits.pass_rows : slots);
    quantized_.reserve(down_.widest(), slots);
  }

  // Reads all rows of the input, and writes this rank's rows of the output.
  Work run(ThreadPool& pool, int rows) override {
    pool.share_rows(rows, [&](int row, int thread) {
      router_.choose(logits_.row(row), workspace_.scratch.row(thread), slots_.choices(row));
    });
    const Range held = workspace_.held_rows(rows);
    Work work;
    for (int first = 0; first < rows; first += slots_.chunk_rows) {
      const Range chunk{first, std::min(first + slots_.chunk_rows, rows)};
      work += run_experts(pool, chunk);
      const Range written{std::max(chunk.begin, held.begin), std::min(chunk.end, held.end)};
      pool.share_rows(std::max(0, written.size()),
                      [&](int row, int) { combine(written.begin + row); });
    }
    return work;
  }

 private:
  void read_shard(const Value& shard) {
    const int experts = logits_.width(), inner = slots_.inner.width(), outputs = output_.width();
    const int first = shard["first_expert"].integer();
    held_experts_ = {first, first + static_cast<int>(down_.matrices.size())};
    require(first >= 0 && held_experts_.end <= experts &&
                gate_up_.matrices.size() == down_.matrices.size(),
            "the experts do not match their router");
    first_inner_ = shard["first_inner"].integer();
    first_output_ = shard["first_output"].integer();
    columns_ = Range::read(shard["columns"], outputs);
    inner_routes_ = Routes::read(shard["inner_routes"], experts, inner, inner);
    output_routes_ = Routes::read(shard["output_routes"], experts, outputs, outputs);
  }

  Work run_experts(ThreadPool& pool, Range rows) {
    const Exchanger::FindRows slots_of = [this](Range experts, std::vector<int>& found) {
      const Range slots = slots_.slots_of(experts);
      for (int slot = slots.begin; slot < slots.end; ++slot) found.push_back(slot);
    };
    const Buffer &inner = slots_.inner, &results = slots_.results;
    slots_.assign(rows, held_experts_);
    Work work;
    for (const ExpertSlots::Batch& batch : slots_.batches()) {
      work += Work::of_product(gate_up_.matrices[batch.expert], batch.count);
      work += Work::of_product(down_.matrices[batch.expert], batch.count);
    }
    multiply(pool, gate_up_, input_.rows(), rows, slots_.rows_by_slot(), inner.rows(first_inner_));
    workspace_.exchanger.run(inner_routes_, inner, inner, slots_of);
    multiply(pool, down_, inner.rows(), slots_.slots_of(held_experts_), nullptr,
             results.rows(first_output_));
    workspace_.exchanger.run(output_routes_, results, results, slots_of);
    return work;
  }

  // Gives each slot a row in its own expert's form.
  Rows prepare_by_slot(ThreadPool& pool, const Layers& layers, Rows input,
                       const int32_t* input_rows) const {
    const Rows output = quantized_.prepared(layers.widest(), input);
    pool.share(static_cast<int>(slots_.batches().size()), [&](int item, int) {
      const ExpertSlots::Batch& batch = slots_.batches()[item];
      for (int slot = batch.first_slot; slot < batch.first_slot + batch.count; ++slot) {
        const int row = input_rows ? input_rows[slot] : slot;
        workspace_.kernels.quantize_input(layers.matrices[batch.expert],
                                          input.data + row * input.stride,
                                          output.data + slot * output.stride);
      }
    });
    return output;
  }

  void multiply(ThreadPool& pool, const Layers& layers, Rows input, Range rows,
                const int32_t* input_rows, Rows output) const {
    input = layers.share_inputs
                ? quantized_.prepare(pool, layers.first(), input, rows)
                : prepare_by_slot(pool, layers, input, std::exchange(input_rows, nullptr));
    const PanelGroups groups(layers.first(), layers.epilogue, 1);
    pool.share(static_cast<int>(slots_.batches().size()) * groups.count(),
               [&](int item, int thread) {
                 const ExpertSlots::Batch& batch = slots_.batches()[item / groups.count()];
                 LinearCall call{.weight = layers.matrices[batch.expert],
                                 .bias = layers.biases[batch.expert],
                                 .epilogue = layers.epilogue,
                                 .scale = 1,
                                 .input = input,
                                 .input_rows = input_rows,
                                 .output = output,
                                 .first_row = batch.first_slot,
                                 .row_count = batch.count,
                                 .first_panel = 0,
                                 .panel_count = 0,
                                 .scratch = workspace_.scratch.row(thread),
                                 .activation = layers.activation};
                 groups.select(item % groups.count(), call);
                 workspace_.kernels.multiply(call);
               });
  }

  void combine(int row) const {
    const Kernels& kernels = workspace_.kernels;
    const std::span<const Choice> chosen = slots_.choices(row);
    const auto result = [&](int choice) {
      return slots_.results.row(slots_.slot_of(row, choice)) + columns_.begin;
    };
    float* sum = result(0);
    kernels.scale(sum, chosen[0].weight, columns_.size(), sum);
    for (int choice = 1; choice < std::ssize(chosen); ++choice) {
      kernels.add_scaled(result(choice), chosen[choice].weight, columns_.size(), sum);
    }
    const auto write = epilogue_ == Epilogue::kAdd ? kernels.add_scaled : kernels.scale;
    write(sum, scale_, columns_.size(), output_.row(row) + columns_.begin);
  }

  const Workspace& workspace_;
  const Buffer &input_, &logits_, &output_;
  const Layers gate_up_, down_;
  const Router router_;
  const Epilogue epilogue_;
  const float scale_;
  ExpertSlots& slots_;
  QuantizedInput& quantized_;
  Range held_experts_, columns_;
  int first_inner_, first_output_;
  Routes inner_routes_, output_routes_;
};
REGISTER_OPERATION(Experts);

}  // namespace
}  // namespace tierline
