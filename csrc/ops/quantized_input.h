// Brings a product's input into the form that its matrix multiplies.
#pragma once

#include "buffer.h"
#include "program.h"
#include "thread_pool.h"

namespace tierline {

class QuantizedInput {
 public:
  // Has room for this many rows, for matrices of at most this many inputs.
  QuantizedInput(const Kernels& kernels, int rows, int inputs)
      : kernels_(kernels), memory_(rows, input_floats({nullptr, Dtype::kInt4, 0, inputs})) {}

  // The rows keep their numbers. For a matrix of floats, the result is the input itself.
  Rows prepare(Worker& worker, const Matrix& weight, Rows input, Range rows) const {
    if (!is_quantized(weight.dtype)) return input;
    const Rows output{memory_.row(0), Buffer::stride_for(input_floats(weight))};
    worker.share_rows(rows.size(), [&](int item) {
      const int row = rows.begin + item;
      kernels_.quantize_input(weight, input.data + row * input.stride,
                              output.data + row * output.stride);
    });
    return output;
  }

 private:
  const Kernels& kernels_;
  Buffer memory_;
};

}  // namespace tierline
