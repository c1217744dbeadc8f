// The kernel targets that this processor can run.
#pragma once

#include <vector>

#include "kernels/table.h"

namespace tierline {

// Fastest first. The last is always the scalar target.
std::vector<const Kernels*> supported_targets();

// Runs every kernel on a small input and compares the bits with the scalar target's.
bool matches_scalar(const Kernels& kernels);

}  // namespace tierline
