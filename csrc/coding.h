// The packed form of weights that a checkpoint has quantised. weights/coding.py says what they
// mean.
#pragma once

#include "dtype.h"

namespace tierline {

// Integer codes are padded to a multiple of this many inputs.
constexpr int kCodedUnit = 32;

// A value for each output and each group of inputs, as panel rows.
struct Plane {
  Dtype dtype = Dtype::kFloat32;
  int group = 0;     // 0 if there is no such plane
  size_t start = 0;  // in a panel, in bytes
};

enum PlaneRole { kScales, kScaleFactors, kOffsets, kOffsetFactors, kZeroPoints, kPlaneRoles };

// A panel has its codes, then any high bits, and then its planes.
//
// float8 codes lie as floats do. Integer codes of 8 bits lie as int8's do, and the low four bits of
// narrower ones as int4's do. Their high bits are in lines of [lane][input % 4], where a byte holds
// the bits of every fourth input, the first lowest.
struct Coding {
  int bits;
  bool has_table;
  uint8_t table[16];  // each code's level, plus 128
  Plane planes[kPlaneRoles];
  const int32_t* order;   // the input that each column of codes multiplies; may be null
  bool has_short_groups;  // rounds its inputs in groups of kLanes, though its planes do not need it

  // lay_out() works these out, and the planes' starts.
  int group;  // the inputs that share a scale as they are rounded; no plane's group cuts one
  size_t high_bits_start, panel_bytes;
};

// An input row is a signed byte for each input, and then an array of each of these by group.
enum CodedFact { kInputScale, kInputSum, kNibbleStart, kByteStart, kCodedFacts };

namespace {

constexpr int coded_floats(int inputs) { return round_up(inputs, kCodedUnit) / 4; }
constexpr int fact_floats(int inputs, int group) {
  return round_up(round_up(inputs, kCodedUnit) / group, kLanes);
}

}  // namespace
}  // namespace tierline
