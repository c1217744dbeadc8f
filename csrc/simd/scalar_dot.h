// The reference for products of integers. Their sums are exact, so any order gives the same bits.
#pragma once

#include "simd/scalar.h"

namespace tierline {
namespace {

// The most rows in an integer tile, how many running sums it may keep, and how far to unroll it.
constexpr int kDotRows = 2, kDotAccumulators = 1, kDotUnrolling = 1;

// Four consecutive weights of each of a panel's outputs.
struct Quads {
  uint8_t code[4 * kLanes];
};

// The running sums of one group, for one input row and one panel. kCoded is as kInt8, but without
// the promise that the sum of two neighbouring inputs fits a byte.
template <Dtype kDtype>
struct Dot {
  // In int4, `half` chooses the low or the high four bits of each byte.
  static Quads load(const std::byte* from, int half) {
    Quads quads;
    for (int i = 0; i < 4 * kLanes; ++i) {
      const auto byte = static_cast<uint8_t>(from[i]);
      quads.code[i] = kDtype == Dtype::kInt4 ? byte >> 4 * half & 15 : byte;
    }
    return quads;
  }

  // `start` is kRounder, less what the codes' offset adds to this group's products.
  void open(float start) {
    for (uint32_t& sum : sums) sum = bits_of(start);
  }
  void add(const Quads& weights, const int8_t* inputs) {
    for (int i = 0; i < 4 * kLanes; ++i) sums[i / 4] += weights.code[i] * inputs[i % 4];
  }
  // kRounder plus the sums. Adding integers to its bits has converted them for nothing.
  Vec close(float) const {
    return each_lane([&](int i) { return float_of(sums[i]); });
  }

  uint32_t sums[kLanes];
};

// As many bytes as a register holds, in units that the compiler can shift.
using Bytes [[gnu::vector_size(16)]] = uint32_t;

// Replaces each byte, which is below 16, by its entry in the table.
inline Bytes look_up(const uint8_t* table, Bytes indices) {
  auto* bytes = reinterpret_cast<uint8_t*>(&indices);
  for (size_t i = 0; i < sizeof indices; ++i) bytes[i] = table[bytes[i]];
  return indices;
}

// How many running sums a tile of int16 products may keep.
constexpr int kWordAccumulators = 1;

// Two consecutive int16 codes for each lane.
struct Pairs {
  int16_t code[2 * kLanes];
};

inline Pairs load_pairs(const std::byte* from) {
  Pairs pairs;
  __builtin_memcpy(&pairs, from, sizeof pairs);
  return pairs;
}

inline void store_pairs(std::byte* to, const Pairs& pairs) {
  __builtin_memcpy(to, &pairs, sizeof pairs);
}

// Makes a pair of each lane's two signed bytes.
inline Pairs widen_to_pairs(const std::byte* firsts, const std::byte* seconds) {
  Pairs pairs;
  for (int i = 0; i < kLanes; ++i) {
    pairs.code[2 * i] = static_cast<int8_t>(firsts[i]);
    pairs.code[2 * i + 1] = static_cast<int8_t>(seconds[i]);
  }
  return pairs;
}

// The running sums of int16 products, for one input row and one panel. They may wrap around on the
// way, as long as they end within int32.
struct WordDot {
  void add(const Pairs& weights, const int16_t* inputs) {
    for (int i = 0; i < 2 * kLanes; ++i) sums[i / 2] += weights.code[i] * inputs[i % 2];
  }
  // Rounded to the nearest float.
  Vec close() const {
    return each_lane([&](int i) { return static_cast<float>(static_cast<int32_t>(sums[i])); });
  }

  uint32_t sums[kLanes] = {};
};

}  // namespace
}  // namespace tierline
