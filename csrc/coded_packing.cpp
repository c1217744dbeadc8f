#include "coded_packing.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace tierline {
namespace {

// Some lanes of a panel, and the source rows that fill them.
struct Lanes {
  const std::byte* rows;
  size_t row_bytes;
  int first, count;
  std::byte* panel;
};

template <class Bits>
Bits read(const std::byte* from) {
  Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

// Makes panel rows of `count` values from `start` in each source row. `spoilt` is the bits that are
// all set in a value that is not finite.
template <class Bits>
bool transpose(const Lanes& lanes, size_t start, int count, Dtype dtype, std::byte* to,
               Bits spoilt) {
  constexpr int kStretch = 256;  // stays in the first-level cache
  bool finite = true;
  for (int begin = 0; begin < count; begin += kStretch) {
    for (int lane = 0, end = std::min(count, begin + kStretch); lane < lanes.count; ++lane) {
      const std::byte* from = lanes.rows + lane * lanes.row_bytes + start;
      Bits* column = reinterpret_cast<Bits*>(to) + lane_slot(dtype, lanes.first + lane);
      for (int k = begin; k < end; ++k) {
        const Bits bits = column[k * kLanes] = read<Bits>(from + k * sizeof(Bits));
        finite &= (bits & spoilt) != spoilt;
      }
    }
  }
  return finite || spoilt == 0;
}

bool pack_values(const Lanes& lanes, size_t start, int count, Dtype dtype, std::byte* to) {
  if (dtype == Dtype::kFloat32)
    return transpose<uint32_t>(lanes, start, count, dtype, to, 0x7f800000);
  if (dtype == Dtype::kFloat16) return transpose<uint16_t>(lanes, start, count, dtype, to, 0x7c00);
  if (dtype == Dtype::kBfloat16) return transpose<uint16_t>(lanes, start, count, dtype, to, 0x7f80);
  return transpose<uint8_t>(lanes, start, count, dtype, to, dtype == Dtype::kFloat8 ? 0x7f : 0);
}

// Works on four codes at a time, which are neighbours in the source and in the panel alike.
template <int kBits>
void pack_integers(const Coding& coding, const Lanes& lanes, int inputs) {
  constexpr int kQuads = kCodedUnit / 4, kHighBits = kBits == 8 ? 0 : kBits - 4;
  constexpr int kLowLines = kBits == 8 ? kQuads : kQuads / 2;
  constexpr uint32_t kEach = 0x01010101;
  uint32_t* low = reinterpret_cast<uint32_t*>(lanes.panel) + lanes.first;
  uint32_t* high = reinterpret_cast<uint32_t*>(lanes.panel + coding.high_bits_start) + lanes.first;
  for (int begin = 0; begin < inputs; begin += kCodedUnit) {
    for (int lane = 0; lane < lanes.count; ++lane) {
      const std::byte* from = lanes.rows + lane * lanes.row_bytes + begin;
      std::byte padded[kCodedUnit];
      if (inputs - begin < kCodedUnit) {
        std::fill(std::copy_n(from, inputs - begin, padded), padded + kCodedUnit, std::byte{});
        from = padded;
      }
      const auto quad = [&](int index) { return read<uint32_t>(from + 4 * index); };
      for (int line = 0; line < kLowLines; ++line) {
        low[line * kLanes + lane] =
            kBits == 8 ? quad(line)
                       : (quad(2 * line) & 15 * kEach) | (quad(2 * line + 1) & 15 * kEach) << 4;
      }
      for (int line = 0, index = 0; line < kHighBits; ++line) {
        uint32_t bits = 0;
        for (int shift = 0; shift < 8; shift += kHighBits) {
          bits |= (quad(index++) >> 4 & ((1 << kHighBits) - 1) * kEach) << shift;
        }
        high[line * kLanes + lane] = bits;
      }
    }
    low += kLowLines * kLanes, high += kHighBits * kLanes;
  }
}

bool pack_lanes(const Coding& coding, const Lanes& lanes, Dtype dtype, int inputs) {
  bool finite = true;
  if (dtype == Dtype::kFloat8) {
    finite = pack_values(lanes, 0, inputs, dtype, lanes.panel);
  } else {
    constexpr decltype(&pack_integers<4>) kByBits[] = {pack_integers<4>, pack_integers<5>,
                                                       pack_integers<6>, nullptr, pack_integers<8>};
    kByBits[coding.bits - 4](coding, lanes, inputs);
  }
  size_t start = inputs;
  for (const Plane& plane : coding.planes) {
    if (plane.group == 0) continue;
    const int count = ceil_div(inputs, plane.group);
    finite &= pack_values(lanes, start, count, plane.dtype, lanes.panel + plane.start);
    start += count * element_bytes(plane.dtype);
  }
  return finite;
}

}  // namespace

void lay_out(Coding& coding, Dtype dtype, int inputs) {
  const auto has = [&](PlaneRole role) { return coding.planes[role].group != 0; };
  const int bits = coding.bits, padded = round_up(inputs, kCodedUnit);
  require(inputs > 0 && inputs <= 1 << 24 && has(kScales) &&
              (has(kOffsets) || !has(kOffsetFactors)) &&
              has(kOffsets) + has(kZeroPoints) + coding.has_table <= 1,
          "a coding's planes do not go together");
  require(dtype == Dtype::kFloat8 ? bits == 8 && !coding.order && !has(kScaleFactors) &&
                                        !has(kOffsets) && !has(kZeroPoints)
                                  : dtype == Dtype::kCoded && bits >= 4 && bits <= 8 && bits != 7,
          "there is no kernel for such codes");
  require(bits == 4 || !coding.has_table, "only codes of four bits may have a table");
  for (int k = 0; coding.order && k < inputs; ++k) {
    require(coding.order[k] >= 0 && coding.order[k] < inputs, "a coding's order is out of range");
  }
  coding.group = coding.has_short_groups ? kLanes : kCodedUnit;
  coding.high_bits_start = size_t{kLanes} * padded / (bits == 8 ? 1 : 2);
  coding.panel_bytes = size_t{kLanes} * padded * bits / 8;
  for (Plane& plane : coding.planes) {
    if (plane.group == 0) continue;
    if (plane.group >= inputs) plane.group = padded;
    require(plane.group > 0 && plane.group % kLanes == 0,
            "a coding's groups are not whole vectors");
    require(!is_quantized(plane.dtype) || plane.dtype == Dtype::kInt8,
            "a plane cannot have that type");
    if (plane.group % kCodedUnit) coding.group = kLanes;
    plane.start = coding.panel_bytes;
    coding.panel_bytes += kLanes * element_bytes(plane.dtype) * ceil_div(padded, plane.group);
  }
  coding.panel_bytes = (coding.panel_bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
}

size_t coded_row_bytes(const Coding& coding, int inputs) {
  size_t size = inputs;
  for (const Plane& plane : coding.planes) {
    if (plane.group) size += ceil_div(inputs, plane.group) * element_bytes(plane.dtype);
  }
  return size;
}

bool pack_codes(const Coding& coding, const SourceRows& source, const PackTarget& target) {
  target.check(source.count, coding.panel_bytes);
  const size_t row_bytes = coded_row_bytes(coding, source.inputs);
  bool finite = true;
  target.for_each_panel(
      source.count, coding.panel_bytes, [&](int row, int first_lane, int lanes, std::byte* panel) {
        finite &=
            pack_lanes(coding, {source.data + row * row_bytes, row_bytes, first_lane, lanes, panel},
                       target.dtype, source.inputs);
      });
  return finite;
}

}  // namespace tierline
