#include <algorithm>
#include <cmath>
#include <numeric>

#include "buffer.h"
#include "coded_packing.h"
#include "half.h"
#include "targets.h"
#include "tests/harness.h"

namespace tierline::tests {
namespace {

// More than one chunk of any length, and a tail in every unit.
constexpr int kInputs = 1024 + 77, kOutputs = 53, kRows = 27;

// Random codes with float32 planes, and the weights that they stand for.
struct Sample {
  Sample(Dtype dtype, const Coding& wanted, std::mt19937& random) : coding(wanted) {
    lay_out(coding, dtype, kInputs);
    matrix = {nullptr, dtype, kOutputs, kInputs, &coding};
    packed.resize(matrix_bytes(matrix));
    matrix.data = packed.data();
    for (int output = 0; output < kOutputs; ++output) add_row(output, random);
  }

  void add_row(int output, std::mt19937& random) {
    std::vector<uint8_t> row(kInputs);
    for (uint8_t& code : row) code = random() % (1 << coding.bits);
    if (matrix.dtype == Dtype::kFloat8) {
      std::ranges::replace_if(row, [](int code) { return code % 128 == 127; }, 0);
    }
    std::vector<float> planes[kPlaneRoles];
    for (int role = 0; role < kPlaneRoles; ++role) {
      const int group = coding.planes[role].group;
      planes[role] = random_floats(random, group ? ceil_div(kInputs, group) : 0);
      const auto* bytes = reinterpret_cast<const uint8_t*>(planes[role].data());
      row.insert(row.end(), bytes, bytes + planes[role].size() * sizeof(float));
    }
    CHECK(pack_codes(coding, {reinterpret_cast<std::byte*>(row.data()), matrix.dtype, 1, kInputs},
                     {packed, matrix.dtype, output, 1, 0}));
    for (int k = 0; k < kInputs; ++k) {
      const auto value = [&](PlaneRole role, double absent) {
        return planes[role].empty() ? absent : planes[role][k / coding.planes[role].group];
      };
      const int middle = planes[kOffsets].empty() ? 1 << (coding.bits - 1) : 0;
      const double level = matrix.dtype == Dtype::kFloat8 ? widen_f8(row[k]) * 256
                           : coding.has_table             ? coding.table[row[k]] - 128
                                                          : row[k] - middle;
      weights[output * kInputs + (coding.order ? coding.order[k] : k)] =
          (level - value(kZeroPoints, 0)) * value(kScales, 1) * value(kScaleFactors, 1) +
          value(kOffsets, 0) * value(kOffsetFactors, 1);
    }
  }

  std::vector<float> times(const Kernels& kernels, std::vector<float> input, int rows) const {
    const Buffer bytes(rows, input_floats(matrix)), output(rows, kOutputs),
        scratch(1, kLinearScratchFloats);
    const bool rounds = is_quantized(matrix.dtype);
    for (int row = 0; rounds && row < rows; ++row) {
      kernels.quantize_input(matrix, &input[row * kInputs], bytes.row(row));
    }
    kernels.multiply({matrix, nullptr, Epilogue::kStore, 1,
                      rounds ? bytes.rows() : Rows{input.data(), kInputs}, nullptr, output.rows(),
                      0, rows, 0, ceil_div(kOutputs, kLanes), scratch.row(0)});
    std::vector<float> results;
    for (int row = 0; row < rows; ++row)
      results.insert(results.end(), output.row(row), output.row(row) + kOutputs);
    return results;
  }

  Coding coding;
  Matrix matrix;
  std::vector<std::byte> packed;
  std::vector<double> weights = std::vector<double>(kOutputs * kInputs);
};

Coding coding_of(int bits, std::initializer_list<int> groups) {
  Coding coding{};
  coding.bits = bits;
  std::ranges::transform(groups, coding.planes,
                         [](int group) { return Plane{Dtype::kFloat32, group}; });
  return coding;
}

void check_products(Dtype dtype, const Coding& coding, double tolerance) {
  std::mt19937 random(coding.bits);
  const Sample sample(dtype, coding, random);
  std::vector<float> input = random_floats(random, kRows * kInputs, 30), row(kInputs);
  const std::vector<float> expected = sample.times(*supported_targets().back(), input, kRows);
  double error = 0, energy = 0;
  for (int i = 0; i < kRows * kOutputs; ++i) {
    const double* weights = &sample.weights[i % kOutputs * kInputs];
    const double exact =
        std::inner_product(weights, weights + kInputs, &input[i / kOutputs * kInputs], 0.0);
    error += std::pow(expected[i] - exact, 2), energy += exact * exact;
  }
  CHECK(std::sqrt(error / energy) < tolerance);
  for (const Kernels* kernels : supported_targets()) {
    for (int rows : {1, 2, 5, 7, kRows}) {
      CHECK(same_bits(sample.times(*kernels, input, rows),
                      {expected.begin(), expected.begin() + rows * kOutputs}));
    }
    unpack_row(*kernels, sample.matrix, kOutputs - 1, 2, row.data());
    for (int k = 0; k < kInputs; ++k) {
      CHECK(std::abs(row[k] - 2 * sample.weights[(kOutputs - 1) * kInputs + k]) < 1e-4);
    }
    for (float bad : {NAN, INFINITY}) {
      std::ranges::fill(row, 1);
      row.back() = bad;
      CHECK(!std::isfinite(sample.times(*kernels, row, 1)[0]));
    }
  }
}

// Rounding even noise to 255 levels leaves an error of 1 / 254 of it, or 3.9e-3.
TEST(integer_codes_are_as_close_as_the_inputs_bytes_allow_and_the_same_in_any_tile) {
  std::vector<int32_t> order(kInputs);
  for (int k = 0; k < kInputs; ++k) order[k] = k * 7 % kInputs;
  Coding reordered = coding_of(4, {128, 0, 0, 0, 128}), tabled = coding_of(4, {16, kInputs});
  reordered.order = order.data(), tabled.has_table = true;
  for (int code = 0; code < 16; ++code) tabled.table[code] = code * code + 1;
  for (const Coding& coding :
       {coding_of(8, {32}), coding_of(8, {kInputs, 0, 0, 0, 48}), coding_of(6, {16, 256}),
        coding_of(5, {32, 256, 32, 256}), coding_of(4, {32, 0, 32}), reordered, tabled}) {
    check_products(Dtype::kCoded, coding, 4.2e-3);
  }
}

TEST(float8_codes_are_multiplied_as_floats_and_the_same_in_any_tile) {
  for (int group : {128, kInputs}) check_products(Dtype::kFloat8, coding_of(8, {group}), 1e-6);
}

TEST(float8_rounds_to_the_nearest_even_code_and_saturates) {
  for (int code = 0; code < 126; ++code) {
    const float low = widen_f8(code) * 256, middle = (low + widen_f8(code + 1) * 256) / 2;
    CHECK(narrow_f8(low) == code && narrow_f8(-low) == code + 128);
    CHECK(narrow_f8(middle) == code + code % 2);
    CHECK(narrow_f8(std::nextafter(middle, 0.0f)) == code &&
          narrow_f8(std::nextafter(middle, 1e9f)) == code + 1);
  }
  CHECK(widen_f8(narrow_f8(-INFINITY)) * 256 == -448);
}

}  // namespace
}  // namespace tierline::tests
