#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "packing.h"
#include "targets.h"
#include "tests/harness.h"

namespace tierline::tests {
namespace {

constexpr int kInputs = 2 * kRun + 19, kOutputs = 57, kRows = 2 * kTileRows + 1;

// A quantised matrix, packed `chunk` rows at a time.
struct Packed {
  Packed(const Kernels& kernels, Dtype dtype, const std::vector<float>& source,
         int chunk = kOutputs)
      : matrix{nullptr, dtype, kOutputs, kInputs}, bytes(matrix_bytes(matrix)) {
    for (int first = 0; first < kOutputs; first += chunk) {
      const auto* rows = reinterpret_cast<const std::byte*>(&source[first * kInputs]);
      finite &=
          pack_rows(kernels, {rows, Dtype::kFloat32, std::min(chunk, kOutputs - first), kInputs},
                    {bytes, dtype, first, 1, 0});
    }
    matrix.data = bytes.data();
  }

  std::vector<float> times(const Kernels& kernels, const std::vector<float>& input,
                           int rows) const {
    const Buffer quantized(rows, input_floats(matrix)), output(rows, kOutputs);
    for (int row = 0; row < rows; ++row) {
      kernels.quantize_input(matrix, &input[row * kInputs], quantized.row(row));
    }
    kernels.multiply({matrix, nullptr, Epilogue::kStore, 1, quantized.rows(), nullptr,
                      output.rows(), 0, rows, 0, ceil_div(kOutputs, kLanes)});
    std::vector<float> results;
    for (int row = 0; row < rows; ++row) {
      results.insert(results.end(), output.row(row), output.row(row) + kOutputs);
    }
    return results;
  }

  Matrix matrix;
  std::vector<std::byte> bytes;
  bool finite = true;
};

std::vector<float> exact_product(const std::vector<float>& input,
                                 const std::vector<float>& weights) {
  std::vector<float> results;
  for (int row = 0; row < kRows; ++row) {
    for (int output = 0; output < kOutputs; ++output) {
      double sum = 0;
      for (int k = 0; k < kInputs; ++k)
        sum += double{input[row * kInputs + k]} * weights[output * kInputs + k];
      results.push_back(static_cast<float>(sum));
    }
  }
  return results;
}

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0, energy = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    energy += std::pow(expected[i], 2);
  }
  return std::sqrt(error / energy);
}

// Rounding to L levels on each side of zero, which reach to about 2.6 standard deviations, leaves
// 2.6 / (L * sqrt(12)) of error: 0.006 for 127, and 0.094 for 8. A product has both operands'.
TEST(quantized_products_are_as_close_as_their_levels_allow) {
  const Kernels& kernels = *supported_targets().front();
  std::mt19937 random(4);
  std::vector<float> weights = random_floats(random, kOutputs * kInputs, 0.05f);
  std::vector<float> input = random_floats(random, kRows * kInputs), unpacked(weights.size());
  for (int row = 0; row < kRows; ++row) input[row * kInputs + 70] = 100;
  for (const auto& [dtype, bound] : {std::pair(Dtype::kInt8, 0.006), {Dtype::kInt4, 0.094}}) {
    const Packed packed(kernels, dtype, weights);
    for (int n = 0; n < kOutputs; ++n)
      unpack_row(kernels, packed.matrix, n, 1, &unpacked[n * kInputs]);
    CHECK(relative_error(unpacked, weights) < bound);
    const std::vector<float> actual = packed.times(kernels, input, kRows);
    CHECK(relative_error(actual, exact_product(input, weights)) < std::hypot(bound, 0.006));
  }
}

TEST(targets_chunks_and_tiles_change_no_quantized_bit) {
  const Kernels& scalar = *supported_targets().back();
  std::mt19937 random(5);
  std::vector<float> weights = random_floats(random, kOutputs * kInputs);
  std::vector<float> input = random_floats(random, kRows * kInputs);
  // Rows of zeros, and lone values, which become runs of the largest codes of either sign.
  for (std::vector<float>* rows : {&weights, &input}) {
    std::fill_n(rows->begin(), 4 * kInputs, 0);
    (*rows)[kInputs] = 3, (*rows)[2 * kInputs] = -3, (*rows)[3 * kInputs + 1] = 3;
  }
  for (Dtype dtype : {Dtype::kInt8, Dtype::kInt4}) {
    const Packed reference(scalar, dtype, weights);
    const std::vector<float> expected = reference.times(scalar, input, kRows);
    CHECK(reference.finite && expected[1] == 0 && expected[kOutputs] == 0);
    // Such an input lies halfway between the codes 63 and 64.
    CHECK(std::abs(std::abs(expected[kOutputs + 1] - 9) - 9.0 / 127) < 0.01);
    CHECK(expected[kOutputs + 2] == -expected[kOutputs + 1]);
    for (const Kernels* kernels : supported_targets()) {
      CHECK(Packed(*kernels, dtype, weights, 7).bytes == reference.bytes);
      for (int rows = 1; rows <= kRows; ++rows) {
        CHECK(same_bits(reference.times(*kernels, input, rows),
                        {expected.begin(), expected.begin() + rows * kOutputs}));
      }
    }
  }
}

TEST(quantizing_hides_no_nan_or_infinity) {
  std::mt19937 random(6);
  const std::vector<float> clean = random_floats(random, kOutputs * kInputs);
  for (const Kernels* kernels : supported_targets()) {
    for (float bad : {NAN, INFINITY, -INFINITY}) {
      std::vector<float> spoilt = clean;
      spoilt[kInputs - 1] = bad;
      int8_t head[kInputs];
      CHECK(!std::isfinite(kernels->quantize_head(spoilt.data(), kInputs, head)));
      for (Dtype dtype : {Dtype::kInt8, Dtype::kInt4}) {
        CHECK(!Packed(*kernels, dtype, spoilt).finite);
        CHECK(!std::isfinite(Packed(*kernels, dtype, clean).times(*kernels, spoilt, 1)[0]));
      }
    }
  }
}

}  // namespace
}  // namespace tierline::tests
