// The target's way to make a tile's int8 or int4 products.
#pragma once

#ifdef __ARM_FEATURE_MATMUL_INT8
#include "simd/neon_matrix_dots.h"
#else
#include "simd/quad_dots.h"
#endif
