// A model as flat lists of operations. Integers named input and output are buffer indices, and all
// weights are borrowed from the caller.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "kernels/table.h"

namespace tierline {

struct Range {
  int begin, end;

  int size() const { return end - begin; }
  bool contains(int index) const { return begin <= index && index < end; }
};

// Part of a buffer. The operation says in what units `rows` counts.
struct Region {
  Range rows, columns;
};

// One message. It may be sent to several ranks, and is received from one.
struct Parcel {
  std::vector<int> ranks;
  std::vector<Region> regions;
};

struct Routes {
  std::vector<Parcel> sends, receives;
};

// What this rank computes. The defaults are those of a rank that works alone.
struct Shard {
  int parts = 1;            // the rows of a pass, and its draws, are cut into this many
  Range rows{0, 1};         // the parts that go through its embedding, norms and linear layers
  Range draws{0, 1};        // the parts that it samples
  int query_group = 0;      // query heads to a KV head in the whole model; 0 if it has whole groups
  int skipped_queries = 0;  // of its first KV head's group, which other ranks have

  Range cut(Range own, int count) const {
    return {count * own.begin / parts, count * own.end / parts};
  }
};

// The table holds the tokens from `first_token` on. The routes bring the rest, and count in tokens.
struct Embed {
  int output;
  Matrix table;
  float scale;
  int first_token = 0;
  Routes routes{};
};

struct Norm {
  int input, output;
  std::span<const float> weight;
  float epsilon;
};

struct Linear {
  int input, output;
  Matrix weight;
  std::span<const float> bias;
  Epilogue epilogue;
  float scale;
  int first_column = 0;  // of the output; a multiple of kLanes
};

// The input holds a row's query, key and value heads in that order. Queries and keys are normed, if
// there are weights for it, and rotated in place; keys and values go to the cache.
struct RopeStore {
  int input;
  int layer;
  std::span<const float> query_norm, key_norm;
  float epsilon;
};

struct Attention {
  int input, output;
  int layer;
  float scale;
  int first_column = 0;  // of the output
};

// Chooses each row's experts from the router's logits, for the Experts that follows.
struct Route {
  int input;
  bool renormalise;
};

// Which part of a mixture a rank holds. The routes count in experts.
struct ExpertShard {
  int first_expert;
  int first_inner, first_output;  // the columns at which its gate_up and its down start
  Range columns;                  // of the output, that it adds up
  Routes inner_routes, output_routes;
};

// Adds the chosen experts' weighted outputs, times `scale`, to the output.
struct Experts {
  int input, output;
  std::vector<Matrix> gate_up, down;
  float scale;
  ExpertShard shard;
};

// Sends from the input and receives into the output. The routes count in the Shard's parts.
struct Exchange {
  int input, output;
  Routes routes;
};

// Gathers the rows whose logits are needed.
struct SelectRows {
  int input, output;
};

using Operation =
    std::variant<Embed, Norm, Linear, RopeStore, Attention, Route, Experts, Exchange, SelectRows>;

struct Program {
  std::vector<int> buffer_widths;
  std::vector<Operation> body;  // runs on every row
  std::vector<Operation> head;  // runs on the rows of draws, and ends by writing their logits
  int logits;
  int query_heads;  // on this rank
  int experts_per_token;
  std::vector<float> rope_frequencies;
  float rope_scale;
  Shard shard{};

  int query_group(int kv_heads) const {
    return shard.query_group ? shard.query_group : query_heads / kv_heads;
  }
};

}  // namespace tierline
