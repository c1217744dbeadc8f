// A model as flat lists of operations. Integers named input and output are buffer indices, and all
// weights are borrowed from the caller.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "kernels/table.h"

namespace tierline {

struct Embed {
  int output;
  Matrix table;
  float scale;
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
};

// Chooses each row's experts from the router's logits, for the Experts that follows.
struct Route {
  int input;
  bool renormalise;
};

// Adds the chosen experts' weighted outputs, times `scale`, to the output.
struct Experts {
  int input, output;
  std::vector<Matrix> gate_up, down;
  float scale;
};

// Gathers the rows whose logits are needed.
struct SelectRows {
  int input, output;
};

using Operation =
    std::variant<Embed, Norm, Linear, RopeStore, Attention, Route, Experts, SelectRows>;

struct Program {
  std::vector<int> buffer_widths;
  std::vector<Operation> body;  // runs on every row
  std::vector<Operation> head;  // runs on the rows of draws, and ends by writing their logits
  int logits;
  int query_heads;
  int experts_per_token;
  std::vector<float> rope_frequencies;
  float rope_scale;
};

}  // namespace tierline
