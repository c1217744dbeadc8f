// A program with every operation that one rank runs, and random weights.
#pragma once

#include <algorithm>
#include <deque>

#include "kv_cache.h"
#include "packing.h"
#include "program.h"
#include "tests/harness.h"

namespace tierline::tests {

// No size is a multiple of the vector width.
constexpr int kVocab = 37, kHidden = 20, kInner = 27, kHeadDim = 10, kQueryHeads = 4, kKvHeads = 2;
constexpr int kLayers = 3, kExperts = 6;

using Fields = std::vector<std::pair<std::string, Value>>;

inline Value buffer(const char* name, int width) {
  return Value::record({{"name", name}, {"width", width}});
}
inline Value range(int begin, int end) { return Value::record({{"begin", begin}, {"end", end}}); }
inline Value operation(const char* kind, Fields fields) {
  fields.emplace_back("kind", kind);
  return Value::record(std::move(fields));
}

constexpr int kWindow = 41;

// Has a table for full attention, one for a window, and a recurrent state of kStateBlocks blocks.
// Between them, its layers have all that is optional both on and off.
class TinyModel {
 public:
  static constexpr int kStateBlocks = 3, kStateBytes = 4096;

  TinyModel(const Kernels& kernels, Dtype dtype, const KvCache& cache)
      : kernels_(kernels),
        dtype_(dtype),
        layer_bytes_(layer_bytes(cache.dtype, cache.block_tokens)) {
    add_norm(residual_, normed_);
    add_attention(0, {1.0, 0.3, 0.1, 0.01, 0.001});
    add_mlp(residual_, "ADD");
    add_recurrence("DeltaRule", 0);
    add_recurrence("SelectiveScan", 1);
    add_gated_convolution();
    if (!cache.in_words) add_latent_attention();
    add_attention(1, {});
    add_experts(residual_, "ADD", "SOFTMAX", 1, {});

    const Value branch = buffer("branch", kHidden), gate = buffer("gate", 1);
    add_attention(2, {1.0, 0.1});
    add_experts(branch, "STORE", "SIGMOID", 3, floats(kExperts));
    body.push_back(
        operation("Multiply",
                  {{"buffer", branch}, {"factors", normed_}, {"first_column", 0}, {"scale", 0.5}}));
    body.push_back(operation("Scale", {{"buffer", branch}, {"factor", floats(1)}}));
    body.push_back(linear(normed_, gate, matrix(1, kHidden)));
    body.push_back(operation("SigmoidGate", {{"buffer", branch}, {"gate", gate}}));
    add_norm(branch, branch, 2);
    body.push_back(operation("Add", {{"input", branch}, {"output", residual_}, {"scale", 0.5}}));
  }

  static int layer_bytes(Dtype dtype, int tokens) {
    return round_up(CacheLayer{nullptr, dtype, tokens, 0, kKvHeads, kHeadDim}.bytes_in_block(),
                    kLineBytes);
  }
  static size_t block_bytes(Dtype dtype, int tokens) {
    return std::max(kLayers * layer_bytes(dtype, tokens), kStateBytes);
  }

  Value program() {
    const Value logits = buffer("logits", kVocab);
    const Value embed = operation("Embed", {{"output", residual_},
                                            {"table", matrix(kVocab, kHidden)},
                                            {"scale", 2},
                                            {"first_token", 0},
                                            {"routes", no_routes_}});
    const Value select = operation("SelectRows", {{"input", residual_}, {"output", normed_}});
    const Value output =
        linear(normed_, logits, matrix(kVocab, kHidden), "STORE", {}, activation("SOFT_CAP"));
    return Value::record(
        {{"entry", Value::list({embed})},
         {"body", Value::list(body)},
         {"head", Value::list({select, output})},
         {"logits", logits},
         {"shard", Value::record({{"parts", 1}, {"rows", range(0, 1)}, {"draws", range(0, 1)}})}});
  }

  std::vector<Value> body;

 private:
  static constexpr int kQueries = kQueryHeads * kHeadDim, kKeys = kKvHeads * kHeadDim;
  static constexpr int kGateUp = 2 * round_up(kInner, kLanes);

  static Value activation(const char* curve) {
    return Value::record({{"curve", curve}, {"slope", 1.7}, {"limit", 2}});
  }
  static Value kv_place(int table, int offset) {
    return Value::record(
        {{"table", table}, {"offset", offset}, {"key_scale", 0.1}, {"value_scale", 0.1}});
  }
  static Value state_place(int block, int offset) {
    return Value::record({{"block", block}, {"offset", offset}});
  }
  static Value rope(std::vector<Value> frequencies) {
    return Value::record({{"frequencies", Value::list(frequencies)}, {"scale", 1.1}});
  }

  static Value heads_of(int kv, int size, const std::vector<Segment>& segments) {
    std::vector<Value> records;
    for (const auto& [each, shared] : segments) {
      records.push_back(Value::record({{"size", each}, {"shared", int{shared}}}));
    }
    return Value::record({{"queries", kQueryHeads},
                          {"kv", kv},
                          {"size", size},
                          {"group", kQueryHeads / kv},
                          {"skipped", 0},
                          {"segments", Value::list(records)}});
  }

  static Value linear(Value input, Value output, Value weight, const char* epilogue = "STORE",
                      Value bias = {}, Value curve = {}) {
    return operation("Linear", {{"input", input},
                                {"output", output},
                                {"weight", weight},
                                {"bias", bias},
                                {"epilogue", epilogue},
                                {"activation", curve},
                                {"scale", 0.75},
                                {"first_column", 0}});
  }

  void add_norm(Value input, Value output, int groups = 1) {
    body.push_back(operation("Norm", {{"input", input},
                                      {"output", output},
                                      {"weight", floats(kHidden)},
                                      {"epsilon", 1e-5},
                                      {"groups", groups}}));
  }

  Value projected(int width) {
    const Value output = buffer("projected", width);
    body.push_back(linear(normed_, output, matrix(width, kHidden)));
    return output;
  }

  // Its result goes to the residual, which is then normed.
  void add_mixer(const char* kind, Fields fields) {
    const Value attended = buffer("attended", kQueries);
    fields.insert(fields.end(), {{"output", attended}, {"first_column", 0}});
    body.push_back(operation(kind, std::move(fields)));
    body.push_back(linear(attended, residual_, matrix(kHidden, kQueries), "ADD"));
    add_norm(residual_, normed_);
  }

  Fields convolution(Value values, Value heads, int channels, int offset) {
    return {{"buffer", values},
            {"heads", heads},
            {"taps", 4},
            {"weight", floats(4 * channels)},
            {"bias", floats(channels)},
            {"places", Value::list({state_place(2, offset)})}};
  }

  void add_recurrence(const std::string& kind, int block) {
    constexpr int kKeyDim = 7, kChannels = 2 * kKvHeads * kKeyDim + kQueries;
    const bool is_delta = kind == "DeltaRule";
    std::vector<Segment> segments{
        {kKeyDim, true}, {kKeyDim, true}, {kHeadDim, false}, {kHeadDim, false}};
    segments.insert(segments.end(), 1 + is_delta, {1, false});
    const Value heads = heads_of(kKvHeads, kHeadDim, segments);
    const Value values = projected(kChannels + kQueries + (1 + is_delta) * kQueryHeads);
    body.push_back(operation("Convolution", convolution(values, heads, kChannels, block * 1024)));
    std::vector<Value> places;
    for (int head = 0; head < kQueryHeads; ++head) places.push_back(state_place(block, head * 512));
    Fields fields{{"buffer", values},
                  {"heads", heads},
                  {"places", Value::list(places)},
                  {"log_rates", floats(kQueryHeads)},
                  {"step_bias", floats(kQueryHeads)}};
    const Fields own =
        is_delta ? Fields{{"norm", floats(kHeadDim)}, {"epsilon", 1e-5}}
                 : Fields{{"skip", floats(kQueryHeads)}, {"step_limits", Value::list({0.1, 2})}};
    fields.insert(fields.end(), own.begin(), own.end());
    add_mixer(kind.c_str(), fields);
  }

  void add_gated_convolution() {
    const Value heads = heads_of(kQueryHeads, kHeadDim, std::vector<Segment>(3, {kHeadDim, false}));
    const Value values = projected(3 * kQueries);
    add_mixer("GatedConvolution", convolution(values, heads, kQueries, 2048));
  }

  void add_latent_attention() {
    constexpr int kLatent = 19, kPlain = 5, kTurned = 4, kKey = kLatent + kTurned;
    std::vector<Value> key_up, value_up;
    for (int head = 0; head < kQueryHeads; ++head) {
      key_up.push_back(packed(Dtype::kBfloat16, kLatent, kPlain, 0.5f));
      value_up.push_back(packed(Dtype::kBfloat16, kHeadDim, kLatent, 0.5f));
    }
    add_mixer("LatentAttention", {{"buffer", projected(kQueryHeads * (kPlain + kTurned))},
                                  {"heads", heads_of(1, kKey, {{kPlain + kTurned, false}})},
                                  {"place", kv_place(0, layer_bytes_)},
                                  {"latent", projected(kKey)},
                                  {"folded", buffer("folded", kQueryHeads * kKey)},
                                  {"attended", buffer("latents", kQueryHeads * kKey)},
                                  {"norm", floats(kLatent)},
                                  {"epsilon", 1e-6},
                                  {"rope", rope({1.0, 0.1})},
                                  {"interleaved", 1},
                                  {"scale", 0.5},
                                  {"key_up", Value::list(key_up)},
                                  {"value_up", Value::list(value_up)}});
  }

  void add_attention(int layer, std::vector<Value> frequencies) {
    const bool slides = layer == 1;  // that layer also has a cap, sinks and gates
    const int all = (1 + slides) * kQueries + 2 * kKeys;
    std::vector<Segment> segments{{kHeadDim, false}, {kHeadDim, true}, {kHeadDim, true}};
    if (slides) segments.push_back({kHeadDim, false});
    const Value qkv = buffer("qkv", all), heads = heads_of(kKvHeads, kHeadDim, segments);
    const Value place = kv_place(slides, layer * layer_bytes_);
    const Matrix bias = floats(all);  // apart, since compilers evaluate arguments in any order
    body.push_back(linear(normed_, qkv, matrix(all, kHidden), "STORE", bias));
    std::vector<Value> norms;
    if (layer < 2) {
      norms = {floats(kHeadDim), floats(kHeadDim)};
    } else {
      body.push_back(operation("QkNorm", {{"source", qkv},
                                          {"buffer", qkv},
                                          {"query_weight", floats(kQueries)},
                                          {"key_weight", floats(kKeys)},
                                          {"epsilon", 1e-5},
                                          {"queries", range(0, kQueries)},
                                          {"keys", range(kQueries, kQueries + kKeys)}}));
    }
    body.push_back(
        operation("RopeStore", {{"buffer", qkv},
                                {"heads", heads},
                                {"place", place},
                                {"rope", frequencies.empty() ? Value() : rope(frequencies)},
                                {"norms", Value::list(norms)},
                                {"value_norm", int{slides}},
                                {"epsilon", 1e-5}}));
    const Value growth = Value::record({{"beta", 0.1}, {"period", 50}});
    body.push_back(
        operation("ScaleQueries", {{"buffer", qkv}, {"heads", heads}, {"growth", growth}}));
    add_mixer("Attention", {{"buffer", qkv},
                            {"heads", heads},
                            {"place", place},
                            {"scale", 1.5},
                            {"window", slides ? kWindow : Value()},
                            {"score_cap", slides ? 4 : Value()},
                            {"sinks", slides ? floats(kQueryHeads) : Value()},
                            {"gated", int{slides}}});
  }

  void add_mlp(Value output, const char* epilogue) {
    const Value inner = buffer("inner", kInner);
    body.push_back(
        linear(normed_, inner, matrix(kGateUp, kHidden), "GATE", {}, activation("GELU")));
    body.push_back(linear(inner, output, matrix(kHidden, kInner), epilogue));
  }

  void add_experts(Value output, const char* epilogue, const char* scoring, int groups,
                   Value bias) {
    const bool gated = groups == 1;
    const int rows = gated ? kGateUp : kInner;
    std::vector<Value> gate_up, down, gate_up_biases, down_biases;
    for (int expert = 0; expert < kExperts; ++expert) {
      gate_up.push_back(matrix(rows, kHidden));
      down.push_back(matrix(kHidden, kInner));
      if (gated) gate_up_biases.push_back(floats(rows));
      if (gated) down_biases.push_back(floats(kHidden));
    }
    const Value logits = buffer("router", kExperts);
    const Value router = Value::record({{"experts_per_token", 2},
                                        {"renormalise", 1},
                                        {"epsilon", 1e-6},
                                        {"scoring", scoring},
                                        {"scale", 1.5},
                                        {"groups", groups},
                                        {"kept_groups", ceil_div(groups, 2)}});
    const Value shard = Value::record({{"columns", range(0, kHidden)},
                                       {"first_expert", 0},
                                       {"first_inner", 0},
                                       {"first_output", 0},
                                       {"inner_routes", no_routes_},
                                       {"output_routes", no_routes_}});
    body.push_back(linear(normed_, logits, matrix(kExperts, kHidden)));
    body.push_back(
        operation("Experts", {{"input", normed_},
                              {"logits", logits},
                              {"output", output},
                              {"gate_up", Value::list(gate_up)},
                              {"down", Value::list(down)},
                              {"router", router},
                              {"choice_bias", bias},
                              {"expert_scales", bias},
                              {"gated", int{gated}},
                              {"activation", activation(gated ? "CLAMPED_SILU" : "RELU_SQUARED")},
                              {"gate_up_biases", Value::list(gate_up_biases)},
                              {"down_biases", Value::list(down_biases)},
                              {"epilogue", epilogue},
                              {"scale", 0.5},
                              {"shard", shard}}));
  }

  Matrix floats(int count) { return packed(Dtype::kFloat32, count, 1, 1); }
  Matrix matrix(int outputs, int inputs) { return packed(dtype_, outputs, inputs, 0.5f); }

  Matrix packed(Dtype dtype, int outputs, int inputs, float spread) {
    Matrix result{nullptr, dtype, outputs, inputs};
    std::vector<float> source = random_floats(random_, outputs * inputs, spread);
    std::vector<std::byte>& memory = weights_.emplace_back(matrix_bytes(result));
    pack_rows(kernels_,
              {reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, outputs, inputs},
              {memory, dtype, 0, 1, 0});
    result.data = memory.data();
    return result;
  }

  const Kernels& kernels_;
  const Dtype dtype_;
  const int layer_bytes_;
  const Value residual_ = buffer("residual", kHidden), normed_ = buffer("normed", kHidden);
  const Value no_routes_ =
      Value::record({{"sends", Value::list({})}, {"receives", Value::list({})}});
  std::mt19937 random_{3};
  std::deque<std::vector<std::byte>> weights_;
};

}  // namespace tierline::tests
