// Brings some inputs' worth of a panel's integer codes into one of the two forms that tiles take:
// nibbles, or bytes. A weight is then scale * (code - 8 or 128) + bias.
#pragma once

#include "half.h"
#include "kernels/epilogue.h"
#include "kernels/planes.h"
#include "simd/dots.h"

namespace tierline {
namespace {

constexpr bool is_nibbles(const Coding& coding) { return coding.bits == 4 && !coding.has_table; }
constexpr bool is_tile_form(const Coding& coding) { return coding.bits == 8 || is_nibbles(coding); }

inline Bytes load_bytes(const std::byte* from) {
  Bytes bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

// Codes with a table have no high bits.
template <int kHighBits>
inline void widen_to_bytes(const Planes& panel, int begin, int end, std::byte* to) {
  constexpr uint32_t kEach = 0x01010101, kHighMask = ((1 << kHighBits) - 1) * kEach;
  constexpr int kLines = kHighBits ? 8 / kHighBits : 2;  // of bytes, at once
  const std::byte* low = panel.panel + begin * kLanes / 2;
  const std::byte* high =
      panel.panel + panel.coding.high_bits_start + begin * kLanes / 8 * kHighBits;
  uint8_t table[16];
  __builtin_memcpy(table, panel.coding.table, sizeof table);
  for (int input = begin; input < end; input += 4 * kLines) {
    if (kHighBits) prefetch(address_of(high) + panel.distance);
#pragma GCC unroll 4
    for (int at = 0; at < kLineBytes; at += sizeof(Bytes)) {
      const Bytes highs = kHighBits ? load_bytes(high + at) : Bytes{};
#pragma GCC unroll 8
      for (int line = 0; line < kLines; ++line) {
        const Bytes nibbles =
            load_bytes(low + line / 2 * kLineBytes + at) >> line % 2 * 4 & 15 * kEach;
        const Bytes codes = nibbles | (highs >> line * kHighBits & kHighMask) << 4;
        const Bytes bytes =
            kHighBits ? codes + (128 - (8 << kHighBits)) * kEach : look_up(table, nibbles);
        __builtin_memcpy(to + line * kLineBytes + at, &bytes, sizeof bytes);
      }
    }
    low += kLines / 2 * kLineBytes, high += kLineBytes, to += kLines * kLineBytes;
  }
}

inline void widen_codes(const Planes& panel, int begin, int end, std::byte* to) {
  if (panel.coding.bits == 5) return widen_to_bytes<1>(panel, begin, end, to);
  if (panel.coding.bits == 6) return widen_to_bytes<2>(panel, begin, end, to);
  widen_to_bytes<0>(panel, begin, end, to);
}

// Writes a vector of each for each group, kSumStride apart.
inline void widen_scales(const Planes& panel, int begin, int end, float* scales, float* biases) {
  panel.for_each_group(kScales, begin, end,
                       [=](int group, Vec scale) { store(scales + group * kSumStride, scale); });
  if (panel.has(kOffsets)) {  // whose codes count from 0, and not from the middle
    const Vec middle = splat(1 << (panel.coding.bits - 1));
    panel.for_each_group(kOffsets, begin, end, [=](int group, Vec offset) {
      store(biases + group * kSumStride, fma(load(scales + group * kSumStride), middle, offset));
    });
  } else if (panel.has(kZeroPoints)) {
    panel.for_each_group(kZeroPoints, begin, end, [=](int group, Vec zero) {
      store(biases + group * kSumStride, load(scales + group * kSumStride) * (splat(0) - zero));
    });
  }
}

// One output's weights, times `factor`.
void decode_row(const Matrix& matrix, int output, float factor, float* row) {
  const Coding& coding = *matrix.coding;
  const Planes panel{coding, matrix.data + output / kLanes * coding.panel_bytes, 0};
  const int lane = output % kLanes;
  for (int begin = 0; begin < matrix.inputs; begin += kCodedUnit) {
    alignas(64) float scales[2 * kSumStride], biases[2 * kSumStride];
    alignas(64) std::byte widened[kCodedUnit * kLanes];
    biases[lane] = biases[kSumStride + lane] = 0;
    widen_scales(panel, begin, begin + kCodedUnit, scales, biases);
    if (coding.bits < 8 && !is_nibbles(coding))
      widen_codes(panel, begin, begin + kCodedUnit, widened);
    const std::byte* bytes = coding.bits == 8 ? panel.panel + begin * kLanes : widened;
    for (int i = 0; i < smaller(kCodedUnit, matrix.inputs - begin); ++i) {
      const int k = begin + i, at = (i >= coding.group) * kSumStride + lane;
      float level;
      if (matrix.dtype == Dtype::kFloat8) {
        level = widen_f8(static_cast<uint8_t>(bytes[i * kLanes + lane])) / kFloat8Share;
      } else if (is_nibbles(coding)) {
        level =
            (static_cast<int>(panel.panel[(k / 8 * kLanes + lane) * 4 + k % 4]) >> (k & 4) & 15) -
            8;
      } else {
        level = static_cast<int>(bytes[(i / 4 * kLanes + lane) * 4 + i % 4]) - 128;
      }
      row[coding.order ? coding.order[k] : k] = (level * scales[at] + biases[at]) * factor;
    }
  }
}

}  // namespace
}  // namespace tierline
