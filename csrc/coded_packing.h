// Moves a checkpoint's codes, with their scales, from rows into panels.
#pragma once

#include "packing.h"

namespace tierline {

// Checks a coding, and completes it for a matrix of this type and number of inputs.
void lay_out(Coding& coding, Dtype dtype, int inputs);

// A source row is a byte for each code, and then its values of each plane in turn.
size_t coded_row_bytes(const Coding& coding, int inputs);

// As pack_rows. The source's type is the target's, and the target starts as zeros.
bool pack_codes(const Coding& coding, const SourceRows& source, const PackTarget& target);

}  // namespace tierline
