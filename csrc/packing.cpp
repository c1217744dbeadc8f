#include "packing.h"

#include <algorithm>
#include <type_traits>

#include "float_mode.h"
#include "half.h"
#include "require.h"

namespace tierline {
namespace {

template <Dtype kDtype>
using Bits = std::conditional_t<kDtype == Dtype::kFloat32, uint32_t, uint16_t>;

template <Dtype kDtype>
constexpr Bits<kDtype> kExponentMask = kDtype == Dtype::kFloat32   ? 0x7f800000
                                       : kDtype == Dtype::kFloat16 ? 0x7c00
                                                                   : 0x7f80;

template <Dtype kFrom, Dtype kTo>
Bits<kTo> convert(Bits<kFrom> bits) {
  if constexpr (kFrom == kTo) {
    return bits;
  } else if constexpr (kFrom == Dtype::kFloat32) {
    return kTo == Dtype::kFloat16 ? narrow_f16(float_of(bits)) : narrow_bf16(float_of(bits));
  } else {
    const float value = kFrom == Dtype::kFloat16 ? widen_f16(bits) : widen_bf16(bits);
    return convert<Dtype::kFloat32, kTo>(bits_of(value));
  }
}

template <class Function>
auto with_dtype(Dtype dtype, Function function) {
  if (dtype == Dtype::kFloat32) return function.template operator()<Dtype::kFloat32>();
  if (dtype == Dtype::kFloat16) return function.template operator()<Dtype::kFloat16>();
  return function.template operator()<Dtype::kBfloat16>();
}

size_t panel_of(const PackTarget& target, int row) {
  return static_cast<size_t>((target.first_output + row) / kLanes) * target.part_count +
         target.part;
}

template <Dtype kFrom, Dtype kTo>
bool pack_as(const SourceRows& source, const PackTarget& target) {
  // A stretch of a panel stays in the first-level cache while its sixteen rows are written.
  constexpr size_t kStretch = 256;
  const size_t inputs = source.inputs;
  const auto* from = reinterpret_cast<const Bits<kFrom>*>(source.data);
  auto* matrix = reinterpret_cast<Bits<kTo>*>(target.matrix.data());
  bool finite = true;
  for (int row = 0; row < source.count;) {
    const int first_lane = (target.first_output + row) % kLanes;
    const int lanes = std::min(kLanes - first_lane, source.count - row);
    Bits<kTo>* panel = matrix + panel_of(target, row) * inputs * kLanes;
    for (size_t begin = 0; begin < inputs; begin += kStretch) {
      const size_t end = std::min(inputs, begin + kStretch);
      for (int lane = 0; lane < lanes; ++lane) {
        const Bits<kFrom>* values = from + (row + lane) * inputs;
        Bits<kTo>* to = panel + lane_slot(kTo, first_lane + lane);
        for (size_t k = begin; k < end; ++k) to[k * kLanes] = convert<kFrom, kTo>(values[k]);
      }
      Bits<kTo> largest = 0;
      for (size_t i = begin * kLanes; i < end * kLanes; ++i) {
        largest = std::max<Bits<kTo>>(largest, panel[i] & kExponentMask<kTo>);
      }
      finite &= largest != kExponentMask<kTo>;
    }
    row += lanes;
  }
  return finite;
}

}  // namespace

bool pack_rows(const SourceRows& source, const PackTarget& target) {
  require(source.count > 0 && source.inputs > 0, "there are no rows to pack");
  require(target.first_output >= 0 && target.part >= 0 && target.part < target.part_count,
          "the rows' place in the matrix is invalid");
  const size_t panel_size = panel_bytes({nullptr, target.dtype, 0, source.inputs});
  require((panel_of(target, source.count - 1) + 1) * panel_size <= target.matrix.size(),
          "the rows do not fit the matrix");
  const StandardFloatMode mode;
  return with_dtype(source.dtype, [&]<Dtype kFrom>() {
    return with_dtype(target.dtype,
                      [&]<Dtype kTo>() { return pack_as<kFrom, kTo>(source, target); });
  });
}

void unpack_row(const Matrix& matrix, int output, float scale, float* row) {
  with_dtype(matrix.dtype, [&]<Dtype kDtype>() {
    const std::byte* panel = matrix.data + output / kLanes * panel_bytes(matrix);
    const auto* from =
        reinterpret_cast<const Bits<kDtype>*>(panel) + lane_slot(kDtype, output % kLanes);
    for (int k = 0; k < matrix.inputs; ++k) {
      row[k] = float_of(convert<kDtype, Dtype::kFloat32>(from[k * kLanes])) * scale;
    }
  });
}

}  // namespace tierline
