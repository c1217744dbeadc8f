// Where a linear layer finds a tile's rows, and what it does with their products. Rows count from
// the call's first.
#pragma once

#include "kernels/activation.h"

namespace tierline {
namespace {

constexpr int kSumStride = kTilePanels * kLanes;

inline void find_rows(const LinearCall& call, int first, int count, const float** rows,
                      int column = 0) {
  const Rows input = call.input;
  const int32_t* const chosen = call.input_rows;
  for (int row = call.first_row + first; count > 0; --count, ++row) {
    *rows++ = input.data + (chosen ? chosen[row] : row) * input.stride + column;
  }
}

// Calls visit(band) for parts of the call whose sums fit its scratch.
template <class Visit>
inline void for_each_band(const LinearCall& call, Visit visit) {
  LinearCall band = call;
  for (int done = 0; done < call.row_count; done += kScratchRows, band.first_row += kScratchRows) {
    band.row_count = smaller(kScratchRows, call.row_count - done);
    visit(band);
  }
}

// Calls visit(output, panel, index of its sums) for each vector of the output.
template <int kPanelsEach, class Visit>
inline void for_each_output(const LinearCall& call, int first, int count, Visit visit) {
  const size_t stride = call.output.stride;
  const int panels = call.panel_count;
  float* const start = call.output.data + (call.first_row + first) * stride +
                       call.first_panel / kPanelsEach * kLanes;
  for (int p = 0; p < panels; p += kPanelsEach) {
    float* to = start + p / kPanelsEach * kLanes;
    for (int r = 0; r < count; ++r, to += stride) visit(to, p, r * kSumStride + p * kLanes);
  }
}

// Asks for the outputs before they are worked out, since rows lie too far apart to be foreseen.
inline void prefetch_outputs(const LinearCall& call, int first, int count) {
  const auto fetch = [](float* to, int, int) { __builtin_prefetch(to, 1); };
  if (call.epilogue == Epilogue::kGate) return for_each_output<2>(call, first, count, fetch);
  for_each_output<1>(call, first, count, fetch);
}

inline void finish_rows(const LinearCall& call, int first, int count, float* sums) {
  if (call.bias) {
    const float* bias = call.bias + call.first_panel * kLanes;
    for_each_output<1>(call, first, count, [=](float*, int p, int at) {
      store(sums + at, load(sums + at) + load(bias + p * kLanes));
    });
  }
  const Vec scale = splat(call.scale);
  if (call.epilogue == Epilogue::kAdd) {
    return for_each_output<1>(call, first, count, [=](float* to, int, int at) {
      store(to, fma(load(sums + at), scale, load(to)));
    });
  }
  if (call.activation.curve == Curve::kClampedSilu) {
    const Vec high = splat(call.activation.limit), low = splat(-call.activation.limit);
    for_each_output<2>(call, first, count, [=](float*, int, int at) {
      store(sums + at + kLanes, max(low, min(high, load(sums + at + kLanes))) + splat(1));
    });
  }
  with_curve(call.activation, [&](auto curve) {
    if (call.epilogue == Epilogue::kGate) {
      for_each_output<2>(call, first, count, [=](float* to, int, int at) {
        store(to, curve(load(sums + at)) * load(sums + at + kLanes));
      });
    } else {
      for_each_output<1>(call, first, count, [=](float* to, int, int at) {
        store(to, curve(load(sums + at) * scale));
      });
    }
  });
}

}  // namespace
}  // namespace tierline
