// Divides a product among threads. The inner dimension is never divided.
#pragma once

#include <algorithm>

#include "kernels/table.h"
#include "require.h"
#include "workspace.h"

namespace tierline {

// Checks that a product writes within a buffer of `outputs` columns, starting at column `first`.
// It writes whole vectors, so products that share a buffer have to run from left to right.
inline void check_product(const Matrix& weight, Epilogue epilogue, const Activation& activation,
                          int inputs, int first, int outputs) {
  const int room = round_up(outputs, kLanes) - first;
  const bool fits = epilogue == Epilogue::kGate
                        ? weight.outputs % (2 * kLanes) == 0 && weight.outputs / 2 <= room
                        : weight.outputs <= room;
  require(weight.inputs == inputs && first >= 0 && fits, "a matrix does not match its buffers");
  require(epilogue == Epilogue::kGate || activation.curve == Curve::kNone ||
              (epilogue == Epilogue::kStore && activation.curve != Curve::kClampedSilu),
          "its activation does not suit its epilogue");
}

// Cuts a matrix into groups of panels, as many as share out evenly among the threads.
class PanelGroups {
 public:
  PanelGroups(const Matrix& weight, Epilogue epilogue, int threads)
      : unit_(epilogue == Epilogue::kGate ? 2 : 1),
        units_(ceil_div(weight.outputs, kLanes) / unit_),
        count_(std::min(units_, round_up(ceil_div(units_ * unit_, kTilePanels), threads))) {}

  int count() const { return count_; }

  void select(int group, LinearCall& call) const {
    call.first_panel = first_panel(group);
    call.panel_count = first_panel(group + 1) - call.first_panel;
  }

 private:
  int first_panel(int group) const {
    return static_cast<int>(int64_t{units_} * group / count_) * unit_;
  }

  int unit_;  // a gate panel stays with its up panel
  int units_;
  int count_;
};

// Runs the call for all of its rows and all panels.
inline void share_linear(ThreadPool& pool, const Workspace& workspace, const LinearCall& whole) {
  // A band of input rows stays in the second-level cache while the weights stream past it, unless
  // that would leave too few rows to share each weight.
  constexpr int kBandBytes = 384 << 10, kFewestBandRows = kScratchRows / 2;
  if (whole.row_count == 0) return;
  const int band_rows = std::max(kFewestBandRows, kBandBytes / 4 / input_floats(whole.weight));
  const int bands = ceil_div(whole.row_count, band_rows);
  const int rows_each = round_up(ceil_div(whole.row_count, bands), kTileRows);
  const PanelGroups groups(whole.weight, whole.epilogue, pool.size());
  pool.share(ceil_div(whole.row_count, rows_each) * groups.count(), [&](int item, int thread) {
    LinearCall call = whole;
    call.scratch = workspace.scratch.row(thread);
    const int skipped = item / groups.count() * rows_each;
    call.first_row += skipped;
    call.row_count = std::min(rows_each, whole.row_count - skipped);
    groups.select(item % groups.count(), call);
    workspace.kernels.multiply(call);
  });
}

}  // namespace tierline
