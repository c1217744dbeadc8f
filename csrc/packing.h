// Moves weights between a checkpoint's row-major form and panels.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/table.h"

namespace tierline {

struct SourceRows {
  const std::byte* data;
  Dtype dtype;
  int count;
  int inputs;
};

// Source row i is output first_output + i of one part of the matrix. Parts take turns panel by
// panel, as gate and up do: this part's panel p is the matrix's panel p * part_count + part.
struct PackTarget {
  std::span<std::byte> matrix;
  Dtype dtype;
  int first_output;
  int part_count;
  int part;

  void check(int rows, size_t panel_size) const;

  // Calls visit(first row, first lane, lanes, panel) for each panel that so many rows reach.
  template <class Visit>
  void for_each_panel(int rows, size_t panel_size, Visit visit) const {
    for (int row = 0, lanes; row < rows; row += lanes) {
      const int first_lane = (first_output + row) % kLanes;
      lanes = std::min(kLanes - first_lane, rows - row);
      visit(row, first_lane, lanes, &matrix[panel_of(row) * panel_size]);
    }
  }

  size_t panel_of(int row) const {
    return static_cast<size_t>((first_output + row) / kLanes) * part_count + part;
  }
};

// Returns whether every value is finite in the target's type. Calls may run at once if they
// write different panels.
bool pack_rows(const Kernels& kernels, const SourceRows& source, const PackTarget& target);

// Writes one output's weights, times `scale`, as floats.
void unpack_row(const Kernels& kernels, const Matrix& matrix, int output, float scale, float* row);

}  // namespace tierline
