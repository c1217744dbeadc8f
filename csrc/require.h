#pragma once

#include <stdexcept>

namespace tierline {

// Checks input at the boundary, before any thread works on it. Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tierline
