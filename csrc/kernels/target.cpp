// Compiled once for each target. The table is the only symbol that leaves this file: the linker
// would merge any shared inline function across targets, and hand AVX code to older processors.
#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"

namespace tierline {

extern const Kernels TIERLINE_TABLE;
const Kernels TIERLINE_TABLE = {
    TIERLINE_TARGET_NAME, linear, attend, fold, rms_norm, narrow, maximum, exponentiate,
};

}  // namespace tierline
