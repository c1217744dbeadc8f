#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tierline {

// The rows of a step that go through the body together. A step is cut into passes so that
// activations stay small, whatever its token budget.
struct Pass {
  struct Row {
    int32_t position;
    const int32_t* blocks;  // the request's block table
    bool continues;         // whether the row before is the same request's previous token
  };

  std::span<const int32_t> tokens;
  std::vector<Row> rows;

  int size() const { return static_cast<int>(rows.size()); }
};

}  // namespace tierline
