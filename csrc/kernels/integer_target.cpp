// Compiled once for each target, under the same rule as float_target.cpp.
#include "kernels/quantize.h"
#include "kernels/quantized_linear.h"
#include "kernels/word_attention.h"

namespace tierline {

extern const IntegerKernels TIERLINE_TABLE;
const IntegerKernels TIERLINE_TABLE = {
    quantized_linear,
    quantize_input,
    quantize_weights,
    decode_row,
    rotate,
    quantize_head<int8_t, 127>,
    quantize_head<int16_t, kValueLevel>,
    quantize_words,
    attend_in_words,
};

}  // namespace tierline
