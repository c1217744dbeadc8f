// Brings a product's input into the form that its matrix multiplies.
#pragma once

#include <utility>

#include "workspace.h"

namespace tierline {

// Matrices with the same number of inputs and equal forms can share a prepared input.
struct InputForm {
  static InputForm of(const Matrix& weight) {
    if (!is_quantized(weight.dtype)) return {};
    if (weight.coding) return {weight.dtype, weight.coding->group, weight.coding->order};
    return {weight.dtype == Dtype::kInt4 ? Dtype::kInt8 : weight.dtype};
  }
  bool operator==(const InputForm&) const = default;

  Dtype dtype = Dtype::kFloat32;
  int group = 0;
  const int32_t* order = nullptr;
};

class QuantizedInput : public SharedPart {
 public:
  explicit QuantizedInput(const Workspace& workspace) : kernels_(workspace.kernels) {}

  bool serves() const { return true; }

  // Makes room for this many rows of a matrix's input.
  void reserve(const Matrix& weight, int rows) {
    const size_t floats = rows * Buffer::stride_for(input_floats(weight));
    if (!is_quantized(weight.dtype) || floats <= floats_) return;
    memory_ = Buffer(rows, input_floats(weight));
    floats_ = floats;
  }

  // Whether the operation just before this one prepares the same input in the same form. It is for
  // operations that prepare one input, and do not write to it.
  bool follows_alike(int operation, const Buffer& input, const Matrix& weight) {
    const Use use{operation, &input, InputForm::of(weight)};
    return std::exchange(last_use_, use) == Use{operation - 1, use.input, use.form};
  }

  // Where prepare() leaves the rows. For a matrix of floats, that is the input itself.
  Rows prepared(const Matrix& weight, Rows input) const {
    if (!is_quantized(weight.dtype)) return input;
    return {memory_.row(0), Buffer::stride_for(input_floats(weight))};
  }

  // The rows keep their numbers.
  Rows prepare(ThreadPool& pool, const Matrix& weight, Rows input, Range rows) const {
    if (!is_quantized(weight.dtype)) return input;
    const Rows output = prepared(weight, input);
    pool.share_rows(rows.size(), [&](int item, int) {
      const int row = rows.begin + item;
      kernels_.quantize_input(weight, input.data + row * input.stride,
                              output.data + row * output.stride);
    });
    return output;
  }

 private:
  struct Use {
    int operation;
    const Buffer* input;
    InputForm form;

    bool operator==(const Use&) const = default;
  };

  const Kernels& kernels_;
  Buffer memory_{0, 0};
  size_t floats_ = 0;
  Use last_use_{};
};

}  // namespace tierline
