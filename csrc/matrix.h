// The packed form of a weight matrix, the same on every target.
#pragma once

#include "coding.h"

namespace tierline {

// int8 and int4 rows are padded to runs of this length, and each run is multiplied by a Hadamard
// matrix. That keeps their products, and spreads any outlier over its run.
constexpr int kRun = 64;

// Beside its codes, a run of inputs has this many floats: its scale, the start of its sum with int8
// weights, and the starts of its two sums with int4 weights.
constexpr int kRunFacts = 4;

// int16 codes, or words, are multiplied in groups of this many, each of which has one int32 sum.
constexpr int kWordGroup = 256;

// Adding this to a small float rounds it to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

// A panel is kLanes outputs, and the last is padded with zeros. Floats are stored as
// [panel][input][lane]. A bfloat16 panel keeps outputs i and i + 8 in one 32-bit word, so that a
// shift and a mask widen it.
//
// An int8 or int4 panel is unsigned codes as [input / 4][lane][input % 4], and then float16 scales
// as [group][lane]. A weight is (code - code_offset) * scale. In int4, each odd set of four inputs
// lies in the high halves of the bytes of the set before.
//
// An int16 panel is signed codes as [input / 2][lane][input % 2], and then a float scale for each
// lane.
struct Matrix {
  const std::byte* data;
  Dtype dtype;
  int outputs;
  int inputs;
  const Coding* coding = nullptr;  // for kCoded and kFloat8
};

namespace {  // Kernels include this file, so its functions may not have external linkage.

constexpr int group_size(Dtype dtype) { return dtype == Dtype::kInt8 ? 64 : 32; }
constexpr int code_offset(Dtype dtype) { return dtype == Dtype::kInt8 ? 128 : 8; }

// What the codes of this many inputs take in a panel.
constexpr size_t code_bytes(Dtype dtype, int inputs) {
  return static_cast<size_t>(round_up(inputs, kRun)) * kLanes / (dtype == Dtype::kInt8 ? 1 : 2);
}

constexpr int group_count(const Matrix& matrix) {
  return round_up(matrix.inputs, kRun) / group_size(matrix.dtype);
}

constexpr size_t panel_bytes(const Matrix& matrix) {
  if (matrix.coding) return matrix.coding->panel_bytes;
  if (!is_quantized(matrix.dtype)) return element_bytes(matrix.dtype) * kLanes * matrix.inputs;
  if (matrix.dtype == Dtype::kInt16) return size_t{kLineBytes} * (ceil_div(matrix.inputs, 2) + 1);
  const int groups = round_up(group_count(matrix), 2);  // to whole cache lines
  return code_bytes(matrix.dtype, matrix.inputs) + sizeof(uint16_t) * kLanes * groups;
}

// The floats that this many words take, padded to whole vectors.
constexpr int word_floats(int count) { return round_up(count, kLanes) / 2; }

// The floats that an input row takes in the form that the matrix multiplies. For int8 and int4
// alike that is a signed byte for each input, and then each run's facts. For int16 it is a word for
// each input, and then each group's scale. coding.h has the form for a checkpoint's codes.
constexpr int input_floats(const Matrix& matrix) {
  const int inputs = matrix.inputs;
  if (!is_quantized(matrix.dtype)) return inputs;
  if (matrix.dtype == Dtype::kCoded) {
    return coded_floats(inputs) + kCodedFacts * fact_floats(inputs, matrix.coding->group);
  }
  if (matrix.dtype == Dtype::kInt16) return word_floats(inputs) + ceil_div(inputs, kWordGroup);
  return ceil_div(inputs, kRun) * (kRun / 4 + kRunFacts);
}

constexpr size_t matrix_bytes(const Matrix& matrix) {
  return panel_bytes(matrix) * ceil_div(matrix.outputs, kLanes);
}

}  // namespace
}  // namespace tierline
