// Compiled once for each target, under the same rule as float_target.cpp.
#include "kernels/quantize.h"
#include "kernels/quantized_linear.h"

namespace tierline {

extern const IntegerKernels TIERLINE_TABLE;
const IntegerKernels TIERLINE_TABLE = {
    quantized_linear, quantize_input, quantize_weights, rotate, quantize_head,
};

}  // namespace tierline
