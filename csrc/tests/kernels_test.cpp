#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "half.h"
#include "packing.h"
#include "portable_math.h"
#include "targets.h"
#include "tests/harness.h"

namespace tierline::tests {
namespace {

TEST(every_target_passes_its_probe) {
  for (const Kernels* kernels : supported_targets()) CHECK(matches_scalar(*kernels));
}

TEST(the_probe_catches_a_wrong_last_bit) {
  Kernels wrong = *supported_targets().back();
  wrong.rms_norm = [](const float* input, const float* weight, float epsilon, int count,
                      float* to) {
    supported_targets().back()->rms_norm(input, weight, epsilon, count, to);
    to[count - 1] = float_of(bits_of(to[count - 1]) ^ 1);
  };
  CHECK(!matches_scalar(wrong));
}

TEST(float16_rounds_to_even_and_saturates_on_every_target) {
  std::vector<float> values;
  std::vector<uint16_t> expected;
  for (uint16_t half = 0; half < 0x7bff; ++half) {
    const float low = widen_f16(half), middle = (low + widen_f16(half + 1)) / 2;
    const uint16_t next = half + 1, even = half % 2 ? next : half, negative = half | 0x8000;
    values.insert(values.end(),
                  {-low, std::nextafter(middle, 0.0f), middle, std::nextafter(middle, 1e9f)});
    expected.insert(expected.end(), {negative, half, even, next});
  }
  values.insert(values.end(), {1e9f, -INFINITY});
  expected.insert(expected.end(), {0x7bff, 0xfbff});
  for (const Kernels* kernels : supported_targets()) {
    std::vector<uint16_t> halves(values.size());
    kernels->narrow(values.data(), static_cast<int>(values.size()), halves.data());
    CHECK(halves == expected);
  }
  CHECK(widen_f16(0x3c00) == 1 && widen_f16(1) == 0x1p-24f && widen_f16(0x7bff) == 65504);
}

TEST(exp_is_accurate_and_the_same_on_every_target) {
  std::mt19937 random(1);
  std::vector<float> inputs = random_floats(random, 5003, 63), first;
  inputs[0] = 0, inputs[1] = -INFINITY, inputs[2] = -65;
  for (const Kernels* kernels : supported_targets()) {
    std::vector<float> results(inputs.size());
    results.push_back(kernels->exponentiate(inputs.data(), 0, 1, 5003, results.data()));
    CHECK(results[0] == 1 && results[1] == 0 && results[2] == 0);
    for (size_t i = 3; i < inputs.size(); ++i) {
      CHECK(std::abs(results[i] / std::exp(double{inputs[i]}) - 1) < 0x1p-21);
    }
    if (first.empty()) first = results;
    CHECK(same_bits(results, first));
  }
}

TEST(the_first_maximum_is_found_unless_a_value_spoils_it) {
  for (const Kernels* kernels : supported_targets()) {
    const auto find = [&](std::initializer_list<std::pair<int, float>> changes, float rest = -1) {
      std::vector<float> values(53, rest);
      for (const auto& [index, value] : changes) values[index] = value;
      return kernels->find_maximum(values.data(), 53);
    };
    CHECK(find({}) == 0 && find({{52, 0}}) == 52 && find({{33, 2}, {20, 2}, {36, 2}}) == 20);
    CHECK(find({{17, -0.0f}, {32, 0}}) == 17 && find({{40, -9}}, -INFINITY) == 40);
    CHECK(find({{50, NAN}}) == -1 && find({{3, INFINITY}}) == -1 && find({}, -INFINITY) == -1);
  }
}

TEST(portable_functions_agree_with_the_c_library) {
  for (double x = 1e-3; x < 2e6; x *= 1.01) {
    const auto [sine, cosine] = sine_cosine(x);
    CHECK(std::abs(sine - std::sin(x)) < 1e-9 && std::abs(cosine - std::cos(x)) < 1e-9);
    CHECK(std::abs(logarithm(x) - std::log(x)) < 1e-12);
  }
}

void check_linear(const Matrix& weight, const Buffer& input, int rows) {
  std::vector<float> column(weight.inputs);
  for (const Kernels* kernels : supported_targets()) {
    const Buffer output(rows, weight.outputs), scratch(1, kLinearScratchFloats);
    kernels->linear({weight, nullptr, Epilogue::kStore, 1, input.rows(), nullptr, output.rows(), 0,
                     rows, 0, ceil_div(weight.outputs, kLanes), scratch.row(0)});
    for (int n = 0; n < weight.outputs; ++n) {
      unpack_row(*kernels, weight, n, 1, column.data());
      for (int row = 0; row < rows; ++row) {
        float sum = 0;
        for (int k = 0; k < weight.inputs; ++k) sum = std::fma(input.row(row)[k], column[k], sum);
        CHECK(bits_of(output.row(row)[n]) == bits_of(sum));
      }
    }
  }
}

TEST(each_output_is_one_chain_whatever_the_tile) {
  constexpr int kInputs = 19, kMostRows = 2 * kTileRows + 1;
  std::mt19937 random(2);
  const Buffer input(kMostRows, kInputs);
  for (int row = 0; row < kMostRows; ++row) {
    std::ranges::copy(random_floats(random, kInputs), input.row(row));
  }
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
    for (int outputs : {1, 32, 41, 64}) {
      std::vector<float> source = random_floats(random, outputs * kInputs);
      std::vector<std::byte> packed(matrix_bytes({nullptr, dtype, outputs, kInputs}));
      CHECK(pack_rows(
          *supported_targets().back(),
          {reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, outputs, kInputs},
          {packed, dtype, 0, 1, 0}));
      for (int rows = 1; rows <= kMostRows; ++rows) {
        check_linear({packed.data(), dtype, outputs, kInputs}, input, rows);
      }
    }
  }
}

TEST(many_rows_of_many_inputs_keep_their_chains) {
  constexpr int kInputs = kWidenedInputs + 3, kRows = 16 * kTileRows + 1, kOutputs = 17;
  std::mt19937 random(7);
  const Buffer input(kRows, kInputs);
  for (int row = 0; row < kRows; ++row)
    std::ranges::copy(random_floats(random, kInputs), input.row(row));
  std::vector<float> source = random_floats(random, kOutputs * kInputs);
  std::vector<std::byte> packed(matrix_bytes({nullptr, Dtype::kBfloat16, kOutputs, kInputs}));
  pack_rows(*supported_targets().back(),
            {reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, kOutputs, kInputs},
            {packed, Dtype::kBfloat16, 0, 1, 0});
  check_linear({packed.data(), Dtype::kBfloat16, kOutputs, kInputs}, input, kRows);
}

TEST(packing_reports_what_does_not_fit) {
  float large = 1e6f;
  std::vector<std::byte> packed(2 * kLanes);
  const SourceRows source{reinterpret_cast<std::byte*>(&large), Dtype::kFloat32, 1, 1};
  CHECK(pack_rows(*supported_targets().back(), source, {packed, Dtype::kBfloat16, 0, 1, 0}));
  CHECK(!pack_rows(*supported_targets().back(), source, {packed, Dtype::kFloat16, 0, 1, 0}));
  CHECK(throws<std::invalid_argument>([&] {
    pack_rows(*supported_targets().back(), source, {packed, Dtype::kFloat16, kLanes, 1, 0});
  }));
}

}  // namespace
}  // namespace tierline::tests
