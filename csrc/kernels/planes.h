// Reads the scales and offsets of a checkpoint's codes as floats.
#pragma once

#include "kernels/tiling.h"

namespace tierline {
namespace {

template <class Visit>
[[gnu::always_inline]] inline auto with_plane_dtype(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat16:
      return visit.template operator()<Dtype::kFloat16>();
    case Dtype::kInt8:
      return visit.template operator()<Dtype::kInt8>();
    case Dtype::kBfloat16:
      return visit.template operator()<Dtype::kBfloat16>();
    case Dtype::kFloat8:
      return visit.template operator()<Dtype::kFloat8>();
    case Dtype::kPower:
      return visit.template operator()<Dtype::kPower>();
    default:
      return visit.template operator()<Dtype::kFloat32>();
  }
}

// One panel's planes. Each read also fetches `distance` past it.
struct Planes {
  const Coding& coding;
  const std::byte* panel;
  ptrdiff_t distance;
  // Each group also fetches a line of the codes to come, so that the memory does not stand idle.
  mutable uintptr_t ahead = 0;
  size_t ahead_step = 0;

  bool has(PlaneRole role) const { return coding.planes[role].group != 0; }

  Vec at(PlaneRole role, int input) const {
    const Plane& plane = coding.planes[role];
    return with_plane_dtype(
        plane.dtype, [&]<Dtype kDtype>() { return read<kDtype>(row(plane, input / plane.group)); });
  }

  // Calls visit(index, values) for each of the coding's groups from input `begin` to `end`. The
  // values are times their factors, which are the next role's plane.
  template <class Visit>
  void for_each_group(PlaneRole role, int begin, int end, Visit visit) const {
    const Plane plane = coding.planes[role];
    const auto factors = static_cast<PlaneRole>(role + 1);
    const int factor_group = role == kZeroPoints ? 0 : coding.planes[factors].group;
    const int step = coding.group, first = begin / plane.group;
    with_plane_dtype(plane.dtype, [&]<Dtype kDtype>() {
      const std::byte* from = row(plane, first);
      uintptr_t line = ahead;
      const size_t line_step = ahead_step;
      int next = (first + 1) * plane.group;
      for (int input = begin, index = 0; input < end;) {
        const Vec factor = factor_group ? at(factors, input) : splat(1);
        const int stop = factor_group ? smaller(end, round_up(input + 1, factor_group)) : end;
        for (; input < stop; input += step, ++index) {
          if (input == next) next += plane.group, from += kLanes * element_bytes(kDtype);
          prefetch(line);
          line += line_step;
          visit(index, read<kDtype>(from) * factor);
        }
      }
      ahead = line;
    });
  }

 private:
  const std::byte* row(const Plane& plane, int index) const {
    return panel + plane.start + index * kLanes * element_bytes(plane.dtype);
  }

  template <Dtype kDtype>
  Vec read(const std::byte* from) const {
    prefetch(address_of(from) + distance);
    const Vec values = load_panel_row<kDtype>(from);
    return kDtype == Dtype::kFloat8 ? values * splat(1 / kFloat8Share) : values;
  }
};

}  // namespace
}  // namespace tierline
