// What a kernel target provides. Every target gives the same bits for the same call.
#pragma once

#include "matrix.h"

namespace tierline {

// A tile, the unit of every product, is at most this many rows by this many panels.
constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;

// Attention cuts a context at multiples of this. Changing it changes results.
constexpr int kPieceTokens = 256;

// Rows of floats. The stride leaves room to write whole vectors past the width.
struct Rows {
  float* data;
  size_t stride;
};

enum class Curve { kNone, kSilu, kGelu, kReluSquared, kSigmoid, kSoftCap, kClampedSilu };

// Activation in model/spec.py describes each curve.
struct Activation {
  Curve curve = Curve::kNone;
  float slope = 1, limit = 1;
};

enum class Epilogue {
  kStore,  // output = activation(scale * (product + bias))
  kAdd,    // output += scale * (product + bias)
  kGate,   // panels alternate between gate and up; output = activation(gate) * up
};

// Some rows of the input times a group of at most kTilePanels panels.
struct LinearCall {
  Matrix weight;
  const float* bias;  // in panel order, padded like the panels; may be null
  Epilogue epilogue;
  float scale;
  Rows input;
  const int32_t* input_rows;  // which input row feeds each output row; null for the same row
  Rows output;
  int first_row, row_count;
  int first_panel, panel_count;
  float* scratch = nullptr;  // kLinearScratchFloats; may be null if there is no coding
  Activation activation = {};
};

// Scratch has room for this many inputs of widened weights, and for the sums of this many rows.
constexpr int kWidenedInputs = 640, kScratchRows = 516;
constexpr int kLinearScratchFloats = (kWidenedInputs + kScratchRows) * kTilePanels * kLanes;

// Attention over part of a context: for each query row, the largest score, the sum of
// exp(score - largest), and the values weighted by those terms.
struct Partial {
  float* maxima;  // this and sums are padded to whole vectors
  float* sums;
  Rows values;
};

struct Piece {
  const std::byte* head;  // its keys in block 0
  const int32_t* blocks;
  int first_position, length;  // the last row sees it to its end
  int first_block = 0;         // `blocks` starts here, and no row sees what lies before
};

// Query rows that share a KV head, against one piece of their context.
//
// In a block, a head holds its keys as [token / lanes][dimension][token % lanes] with
// lanes = min(kLanes, block_tokens), which makes them panels, then its values as
// [token][dimension]. Up to a vector past the last value may be read and is then discarded. In
// int8, a float scale for each token's key follows, and then one for each value.
//
// int16 has such scales too, and keeps pairs together: keys are [token / lanes][dimension / 2]
// [token % lanes][dimension % 2], and values are [token / 2][dimension][token % 2].
//
// Where the keys are the values too, as in latent attention, a head holds only its keys and their
// scales. That is not for int16.
//
// float8 is read as kFloat8Share of its values, for which the caller makes up.
struct AttentionCall {
  const float* const* queries;
  const int32_t* lengths;  // how much of the piece each row sees: at least 1, never falling
  int row_count;
  int head_dim;
  float scale;
  Dtype dtype;
  Piece piece;
  Piece next;  // what the thread attends to afterwards, for prefetching; it may have no length
  size_t block_stride;  // in bytes
  int block_tokens;     // a power of two
  float* panels;        // scratch, panel_floats(head_dim)
  Partial result;
  const int32_t* starts = nullptr;  // where each row's window starts in the piece; never falling
  float score_cap = 0;              // c, in c * tanh(score / c); 0 for none
  bool keys_are_values = false;
};

// One causal convolution for each of some channels, over consecutive tokens of one request.
struct ConvolutionCall {
  Rows values;  // changed in place
  int row_count, channels, taps;
  const float* weights;  // [taps][weight_stride]
  size_t weight_stride;
  const float* bias;  // may be null
  Activation activation;
  const float* before;  // the earlier inputs, as [taps - 1][channels]; null for zeros
  float* after;         // may be the same
};
constexpr int kMostTaps = 16;

// Some value columns of one head's matrix S, over consecutive tokens of one request. For each:
//   update = gain * (value - (corrects ? decay * key S : 0))
//   S = decay * S + the outer product of key and update
//   output = query S
// S is stored as [column / kLanes][key_dim][kLanes]. Columns do not affect each other.
struct RecurrenceCall {
  Rows queries, keys, values, output;
  Rows factors;  // the decay and then the gain
  int row_count, key_dim, columns;
  bool corrects;
  const float* before;  // null for zeros
  float* after;         // may be the same
};

namespace {
constexpr int panel_floats(int head_dim) {
  return kPieceTokens * (head_dim + round_up(head_dim, kLanes));
}
}  // namespace

struct FloatKernels {
  void (*linear)(const LinearCall& call);
  void (*attend)(const AttentionCall& call);
  // Merges the piece that follows into the total.
  void (*fold)(const Partial& total, const Partial& piece, int row_count, int head_dim);
  void (*rms_norm)(const float* input, const float* weight, float epsilon, int count,
                   float* output);
  // Turns each pair of dimensions i and i + half. `turns` is the cosines and then the sines.
  void (*turn_pairs)(float* head, const float* turns, int half);
  // output = input * factor, and output += input * factor with two roundings.
  void (*scale)(const float* input, float factor, int count, float* output);
  void (*add_scaled)(const float* input, float factor, int count, float* output);
  // To float16, saturating at its largest finite value.
  void (*narrow)(const float* input, int count, uint16_t* output);
  void (*narrow_to_f8)(const float* input, float factor, int count, uint8_t* output);
  // Passes over NaN.
  float (*maximum)(const float* input, int count);
  // Where the maximum first is, or -1 if that is not finite or there is a NaN.
  int (*find_maximum)(const float* input, int count);
  // Writes exp((input - shift) * scale) and returns the sum. The output may be the input.
  float (*exponentiate)(const float* input, float shift, float scale, int count, float* output);
  // output = activation(input), times `factors` unless that is null. Any of them may be the same.
  void (*activate)(const float* input, const Activation& activation, const float* factors,
                   int count, float* output);
  void (*convolve)(const ConvolutionCall& call);
  void (*recur)(const RecurrenceCall& call);
};

struct IntegerKernels {
  // The call's input rows are those that quantize_input made for its matrix.
  void (*quantized_linear)(const LinearCall& call);
  void (*quantize_input)(const Matrix& weight, const float* input, float* output);
  // Takes a run of a float32 panel. Returns whether it and its scales are finite.
  bool (*quantize_weights)(const float* run, Dtype dtype, std::byte* codes, uint16_t* scales);
  // One output's weights from a matrix with a coding, times the factor.
  void (*decode_row)(const Matrix& matrix, int output, float factor, float* row);
  // Multiplies each whole run by the Hadamard matrix that is its own inverse.
  void (*rotate)(float* row, int count);
  // To signed bytes. Returns their scale.
  float (*quantize_head)(const float* input, int count, int8_t* output);
  // To the words of a cached value. Returns their scale.
  float (*quantize_value)(const float* input, int count, int16_t* output);
  // To words with one scale, which it returns. Any `group` of them that starts at a multiple of
  // that may then be multiplied by another such. Writes whole vectors.
  float (*quantize_words)(const float* input, int count, int group, int16_t* output);
  // For an int8 or int16 cache and an even head_dim. Each query is word_floats(head_dim) from
  // quantize_words, and then their scale.
  void (*attend_in_words)(const AttentionCall& call);
};

struct Kernels : FloatKernels, IntegerKernels {
  const char* name;

  void multiply(const LinearCall& call) const {
    (is_quantized(call.weight.dtype) ? quantized_linear : linear)(call);
  }
};

}  // namespace tierline
