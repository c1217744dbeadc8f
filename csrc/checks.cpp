#include "checks.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "require.h"

namespace tierline {
namespace {

bool within(int64_t index, int64_t count) { return index >= 0 && index < count; }

bool within(Range range, int count) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= count;
}

void check_routes(const Routes& routes, int units, int input_width, int output_width) {
  for (const bool sending : {true, false}) {
    for (const Parcel& parcel : sending ? routes.sends : routes.receives) {
      require(sending || parcel.ranks.size() == 1, "a parcel comes from one rank");
      for (const Region& region : parcel.regions) {
        require(within(region.rows, units) && region.rows.size() > 0 &&
                    within(region.columns, sending ? input_width : output_width),
                "a route does not match its buffers");
      }
    }
  }
}

struct OperationChecker {
  const Program& program;
  const KvCache& cache;
  bool in_head;
  int routed_experts = 0;

  int width(int buffer) const {
    require(within(buffer, std::ssize(program.buffer_widths)), "no such buffer");
    return program.buffer_widths[buffer];
  }

  void check_product(const Matrix& weight, int inputs, int first, int outputs, bool gated) const {
    const int room = round_up(outputs, kLanes) - first;
    require(weight.inputs == inputs && first >= 0 && first % kLanes == 0 &&
                (gated ? weight.outputs % (2 * kLanes) == 0 && weight.outputs <= 2 * room
                       : weight.outputs <= room),
            "a matrix does not match its buffers");
  }

  void check_heads(int input, int layer) const {
    require(!in_head && within(layer, cache.layers), "no such layer");
    require(width(input) == (program.query_heads + 2 * cache.kv_heads) * cache.head_dim,
            "a buffer does not match the attention heads");
  }

  void operator()(const Embed& op) const {
    require(!in_head && op.table.inputs == width(op.output) &&
                within({op.first_token, op.first_token + op.table.outputs}, width(program.logits)),
            "the embedding does not match the model");
    check_routes(op.routes, width(program.logits), width(op.output), width(op.output));
  }
  void operator()(const Norm& op) const {
    require(width(op.input) == std::ssize(op.weight) && width(op.output) == width(op.input),
            "a norm does not match its buffers");
  }
  void operator()(const Linear& op) const {
    require(op.input != op.output, "a linear layer cannot work in place");
    check_product(op.weight, width(op.input), op.first_column, width(op.output),
                  op.epilogue == Epilogue::kGate);
    require(op.bias.empty() || std::ssize(op.bias) == round_up(op.weight.outputs, kLanes),
            "a bias does not match its matrix");
  }
  void operator()(const RopeStore& op) const {
    check_heads(op.input, op.layer);
    for (std::span<const float> weight : {op.query_norm, op.key_norm}) {
      require(weight.empty() || std::ssize(weight) == cache.head_dim,
              "a norm does not match the head size");
    }
  }
  void operator()(const Attention& op) const {
    check_heads(op.input, op.layer);
    const int end = op.first_column + program.query_heads * cache.head_dim;
    require(within({op.first_column, end}, width(op.output)) && op.scale > 0,
            "attention does not match its output");
  }
  void operator()(const Route& op) {
    routed_experts = width(op.input);
    require(!in_head && within(program.experts_per_token - 1, routed_experts),
            "there are too few experts");
  }
  void operator()(const Experts& op) const {
    const ExpertShard& shard = op.shard;
    const int count = static_cast<int>(op.down.size()), outputs = width(op.output);
    require(count > 0 && std::ssize(op.gate_up) == count &&
                within({shard.first_expert, shard.first_expert + count}, routed_experts) &&
                within(shard.columns, outputs),
            "the experts do not match their router");
    const int inner = op.down.front().inputs;
    for (int expert = 0; expert < count; ++expert) {
      const Matrix &gate_up = op.gate_up[expert], &down = op.down[expert];
      require(gate_up.outputs == op.gate_up[0].outputs && down.outputs == op.down[0].outputs,
              "the experts differ in size");
      for (const auto& [own, first] : {std::pair(gate_up, op.gate_up[0]), {down, op.down[0]}}) {
        require(own.dtype == first.dtype || !(is_quantized(own.dtype) || is_quantized(first.dtype)),
                "the experts differ in quantisation");
      }
      check_product(gate_up, width(op.input), shard.first_inner, inner, true);
      check_product(down, inner, shard.first_output, outputs, false);
    }
    check_routes(shard.inner_routes, routed_experts, inner, inner);
    check_routes(shard.output_routes, routed_experts, outputs, outputs);
  }
  void operator()(const Exchange& op) const {
    check_routes(op.routes, program.shard.parts, width(op.input), width(op.output));
  }
  void operator()(const SelectRows& op) const {
    require(in_head && op.input != op.output && width(op.input) == width(op.output),
            "selected rows do not match their buffers");
  }
};

}  // namespace

void check_program(const Program& program, const KvCache& cache) {
  require(cache.block_count > 0 && cache.layers > 0 && cache.kv_heads > 0 && cache.head_dim > 0 &&
              cache.block_tokens > 0 && std::has_single_bit<unsigned>(cache.block_tokens),
          "the cache's shape is invalid");
  const size_t size = cache.block_count * cache.block_bytes() + kLanes * element_bytes(cache.dtype);
  require(
      cache.dtype != Dtype::kBfloat16 && cache.dtype != Dtype::kInt4 && cache.memory.size() >= size,
      "the cache's memory is too small, or of the wrong type");
  const Shard& shard = program.shard;
  const int group = program.query_group(cache.kv_heads);
  require(program.query_heads > 0 && within(shard.skipped_queries, group) &&
              ceil_div(shard.skipped_queries + program.query_heads, group) == cache.kv_heads,
          "the query heads do not match the KV heads");
  require(within(shard.parts - 1, 1 << 16) && within(shard.rows, shard.parts) &&
              within(shard.draws, shard.parts),
          "the shard's rows are invalid");
  require(2 * std::ssize(program.rope_frequencies) == cache.head_dim,
          "there must be one RoPE frequency for each pair of dimensions");
  require(std::ranges::all_of(program.buffer_widths, [](int width) { return width > 0; }) &&
              within(program.logits, std::ssize(program.buffer_widths)) &&
              program.experts_per_token >= 0,
          "the program's buffers are invalid");
  OperationChecker body{program, cache, false}, head{program, cache, true};
  for (const Operation& op : program.body) std::visit(body, op);
  for (const Operation& op : program.head) std::visit(head, op);
}

void check_step(const Step& step, const KvCache& cache, int vocab_size) {
  for (int32_t token : step.tokens) require(within(token, vocab_size), "a token is out of range");
  for (int32_t block : step.blocks) {
    require(within(block, cache.block_count), "a block is out of range");
  }
  int64_t rows = 0;
  for (const Span& span : step.spans) {
    const int64_t last_position = int64_t{span.position} + span.token_count - 1;
    require(span.token_count > 0 && span.position >= 0 && last_position < 1 << 30,
            "a span is empty or out of range");
    require(span.first_block >= 0 &&
                span.first_block + last_position / cache.block_tokens < std::ssize(step.blocks),
            "a span has too few blocks");
    rows += span.token_count;
  }
  require(rows == std::ssize(step.tokens), "the spans do not cover the tokens");

  int64_t adjustments = 0;
  int32_t previous_row = -1;
  for (const Draw& draw : step.draws) {
    require(draw.row > previous_row && draw.row < rows, "draws must be in row order");
    require(within(int64_t{draw.known_token} + 1, vocab_size + 1) &&
                within(int64_t{draw.logprobs} + 1, vocab_size + 2) && draw.adjustment_count >= 0,
            "a draw is out of range");
    require(draw.top_k >= 0 && draw.temperature >= 0 && std::isfinite(draw.temperature) &&
                draw.top_p >= 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
            "a sampling parameter is out of range");
    require(draw.mask < std::ssize(step.masks) / mask_bytes(vocab_size),
            "a draw's mask is missing");
    previous_row = draw.row;
    adjustments += draw.adjustment_count;
  }
  require(adjustments == std::ssize(step.adjustments), "the draws do not cover the adjustments");
  for (const Adjustment& adjustment : step.adjustments) {
    require(within(adjustment.token, vocab_size) && adjustment.penalty > 0 &&
                adjustment.bias < INFINITY,
            "an adjustment is out of range");
  }
  require(step.logits.empty() || step.logits.size() == step.draws.size() * vocab_size,
          "the array for logits has the wrong size");
}

}  // namespace tierline
