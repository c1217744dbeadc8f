#include "packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "buffer.h"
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

template <Dtype kFrom, Dtype kTo>
bool pack_as(const SourceRows& source, const PackTarget& target) {
  // A stretch of a panel stays in the first-level cache while its sixteen rows are written.
  constexpr size_t kStretch = 256;
  const size_t inputs = source.inputs;
  const auto* from = reinterpret_cast<const Bits<kFrom>*>(source.data);
  const size_t panel_size = inputs * kLanes * sizeof(Bits<kTo>);
  bool finite = true;
  target.for_each_panel(source.count, panel_size,
                        [&](int row, int first_lane, int lanes, std::byte* bytes) {
                          auto* panel = reinterpret_cast<Bits<kTo>*>(bytes);
                          for (size_t begin = 0; begin < inputs; begin += kStretch) {
                            const size_t end = std::min(inputs, begin + kStretch);
                            for (int lane = 0; lane < lanes; ++lane) {
                              const Bits<kFrom>* values = from + (row + lane) * inputs;
                              Bits<kTo>* to = panel + lane_slot(kTo, first_lane + lane);
                              for (size_t k = begin; k < end; ++k)
                                to[k * kLanes] = convert<kFrom, kTo>(values[k]);
                            }
                            Bits<kTo> largest = 0;
                            for (size_t i = begin * kLanes; i < end * kLanes; ++i) {
                              largest = std::max<Bits<kTo>>(largest, panel[i] & kExponentMask<kTo>);
                            }
                            finite &= largest != kExponentMask<kTo>;
                          }
                        });
  return finite;
}

// Some lanes of one panel, from as many consecutive source rows.
template <Dtype kFrom>
bool quantize_lanes(const Kernels& kernels, const Bits<kFrom>* from, const Matrix& shape,
                    int first_lane, int lanes, std::byte* panel) {
  const size_t inputs = shape.inputs, run_bytes = code_bytes(shape.dtype, kRun);
  const int run_groups = kRun / group_size(shape.dtype);
  auto* all_scales = reinterpret_cast<uint16_t*>(panel + code_bytes(shape.dtype, shape.inputs));
  alignas(64) float run[kRun][kLanes] = {};
  std::byte codes[kRun * kLanes];
  uint16_t scales[2 * kLanes];
  bool finite = true;
  for (size_t first = 0; first < inputs; first += kRun, panel += run_bytes) {
    const size_t count = std::min<size_t>(kRun, inputs - first);
    if (count < kRun) std::memset(run, 0, sizeof run);
    for (int lane = 0; lane < lanes; ++lane) {
      const Bits<kFrom>* values = from + lane * inputs + first;
      for (size_t k = 0; k < count; ++k) {
        run[k][first_lane + lane] = float_of(convert<kFrom, Dtype::kFloat32>(values[k]));
      }
    }
    if (lanes == kLanes) {
      finite &= kernels.quantize_weights(run[0], shape.dtype, panel, all_scales);
    } else {
      finite &= kernels.quantize_weights(run[0], shape.dtype, codes, scales);
      for (size_t at = 4 * first_lane; at < run_bytes; at += 4 * kLanes) {
        std::copy_n(codes + at, 4 * lanes, panel + at);
      }
      for (int at = first_lane; at < run_groups * kLanes; at += kLanes) {
        std::copy_n(scales + at, lanes, all_scales + at);
      }
    }
    all_scales += run_groups * kLanes;
  }
  return finite;
}

template <Dtype kFrom>
bool quantize_rows(const Kernels& kernels, const SourceRows& source, const PackTarget& target) {
  const Matrix shape{nullptr, target.dtype, 0, source.inputs};
  const auto* from = reinterpret_cast<const Bits<kFrom>*>(source.data);
  bool finite = true;
  target.for_each_panel(
      source.count, panel_bytes(shape), [&](int row, int first_lane, int lanes, std::byte* panel) {
        finite &= quantize_lanes<kFrom>(kernels, from + size_t{1} * row * source.inputs, shape,
                                        first_lane, lanes, panel);
      });
  return finite;
}

template <Dtype kFrom>
bool pack_words(const Kernels& kernels, const SourceRows& source, const PackTarget& target) {
  const int inputs = source.inputs, pairs = ceil_div(inputs, 2);
  const size_t panel_size = panel_bytes({nullptr, Dtype::kInt16, 0, inputs});
  const auto* from = reinterpret_cast<const Bits<kFrom>*>(source.data);
  // Each row is its pairs and then its scale, so that a panel is the rows' transpose.
  const Buffer floats(1, inputs), rows(kLanes, word_floats(inputs) + 1);
  bool finite = true;
  target.for_each_panel(
      source.count, panel_size, [&](int, int first_lane, int lanes, std::byte* panel) {
        for (int lane = 0; lane < lanes; ++lane, from += inputs) {
          std::transform(from, from + inputs, floats.row(0), [](Bits<kFrom> bits) {
            return float_of(convert<kFrom, Dtype::kFloat32>(bits));
          });
          auto* words = reinterpret_cast<int16_t*>(rows.row(lane));
          rows.row(lane)[pairs] = kernels.quantize_words(floats.row(0), inputs, kWordGroup, words);
          finite &= std::isfinite(rows.row(lane)[pairs]);
        }
        std::byte* to = panel + first_lane * sizeof(float);
        const Rows all = rows.rows();
        for (int k = 0; k <= pairs; ++k, to += kLineBytes) {
          for (int lane = 0; lane < lanes; ++lane) {
            std::memcpy(to + lane * sizeof(float), all.data + lane * all.stride + k, sizeof(float));
          }
        }
      });
  return finite;
}

void unpack_words(const Matrix& matrix, int output, float scale, float* row) {
  const std::byte* panel = matrix.data + output / kLanes * panel_bytes(matrix);
  const auto* words = reinterpret_cast<const int16_t*>(panel) + output % kLanes * 2;
  const auto* scales = reinterpret_cast<const float*>(panel + panel_bytes(matrix) - kLineBytes);
  const float step = scales[output % kLanes] * scale;
  for (int k = 0; k < matrix.inputs; ++k) row[k] = words[k / 2 * 2 * kLanes + k % 2] * step;
}

void dequantize_row(const Kernels& kernels, const Matrix& matrix, int output, float scale,
                    float* row) {
  const Dtype dtype = matrix.dtype;
  const std::byte* panel = matrix.data + output / kLanes * panel_bytes(matrix);
  const auto* scales = reinterpret_cast<const uint16_t*>(panel + code_bytes(dtype, matrix.inputs));
  const int lane = output % kLanes, size = group_size(dtype);
  const auto code = [&](int k) {
    if (dtype == Dtype::kInt8) return static_cast<int>(panel[(k / 4 * kLanes + lane) * 4 + k % 4]);
    return static_cast<int>(panel[(k / 8 * kLanes + lane) * 4 + k % 4]) >> (k & 4) & 15;
  };
  for (int first = 0; first < matrix.inputs; first += kRun) {
    float run[kRun];
    for (int begin = first; begin < first + kRun; begin += size) {
      const float step = widen_f16(scales[begin / size * kLanes + lane]);
      for (int k = begin; k < begin + size; ++k) {
        run[k - first] = static_cast<float>(code(k) - code_offset(dtype)) * step;
      }
    }
    kernels.rotate(run, kRun);
    // The transform that packed them lengthened the weights 8 times.
    kernels.scale(run, scale / 8, std::min(kRun, matrix.inputs - first), row + first);
  }
}

}  // namespace

void PackTarget::check(int rows, size_t panel_size) const {
  require(rows > 0 && panel_size > 0, "there are no rows to pack");
  require(first_output >= 0 && part >= 0 && part < part_count,
          "the rows' place in the matrix is invalid");
  require((panel_of(rows - 1) + 1) * panel_size <= matrix.size(), "the rows do not fit the matrix");
}

bool pack_rows(const Kernels& kernels, const SourceRows& source, const PackTarget& target) {
  require(source.inputs > 0 && source.dtype <= Dtype::kBfloat16,
          "the source must be floating-point");
  require(target.dtype <= Dtype::kInt16, "rows of floats cannot be packed in that type");
  target.check(source.count, panel_bytes({nullptr, target.dtype, 0, source.inputs}));
  const StandardFloatMode mode;
  return with_dtype(source.dtype, [&]<Dtype kFrom>() {
    if (target.dtype == Dtype::kInt16) return pack_words<kFrom>(kernels, source, target);
    if (is_quantized(target.dtype)) return quantize_rows<kFrom>(kernels, source, target);
    return with_dtype(target.dtype,
                      [&]<Dtype kTo>() { return pack_as<kFrom, kTo>(source, target); });
  });
}

void unpack_row(const Kernels& kernels, const Matrix& matrix, int output, float scale, float* row) {
  if (matrix.coding) return kernels.decode_row(matrix, output, scale, row);
  if (matrix.dtype == Dtype::kInt16) return unpack_words(matrix, output, scale, row);
  if (is_quantized(matrix.dtype)) return dequantize_row(kernels, matrix, output, scale, row);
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
