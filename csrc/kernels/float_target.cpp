// Compiled once for each target. The table is the only symbol that leaves this file: the linker
// would merge any shared inline function across targets, and hand AVX code to older processors.
#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace tierline {

extern const FloatKernels TIERLINE_TABLE;
const FloatKernels TIERLINE_TABLE = {
    linear,       attend,  fold,         rms_norm,     turn_pairs, scale_row, add_scaled, narrow,
    narrow_to_f8, maximum, find_maximum, exponentiate, activate,   convolve,  recur,
};

}  // namespace tierline
