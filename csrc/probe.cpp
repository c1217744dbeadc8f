// Proves a target against the scalar one.
#include <algorithm>
#include <cstring>

#include "buffer.h"
#include "coded_packing.h"
#include "float_mode.h"
#include "targets.h"

namespace tierline {
namespace {

// The sizes are odd so that every tail is taken.
constexpr int kRows = 7, kManyRows = 19, kWidth = 69, kStride = 80, kOutputs = kTilePanels * kLanes;

std::vector<float> noise(size_t count) {
  std::vector<float> values(count);
  uint32_t state = 1;
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 8) * 0x1p-23f - 1.0f;
  }
  return values;
}

void probe_linear(const Kernels& kernels, Dtype dtype, std::vector<float> source,
                  std::vector<float>& results) {
  // The transform makes this lone value a run of the largest codes, which would show saturation.
  std::fill_n(source.begin(), kWidth, 0);
  source[0] = 1;
  Matrix weight{nullptr, dtype, kOutputs, kWidth};
  std::vector<std::byte> packed(matrix_bytes(weight));
  pack_rows(kernels,
            {reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, kOutputs, kWidth},
            {packed, dtype, 0, 1, 0});
  weight.data = packed.data();
  std::vector<float> input = source, output(kRows * kStride);
  for (int row = 0; is_quantized(dtype) && row < kRows; ++row) {
    kernels.quantize_input(weight, &source[row * kStride], &input[row * kStride]);
  }
  for (Epilogue epilogue : {Epilogue::kStore, Epilogue::kAdd, Epilogue::kGate}) {
    const int rows = epilogue == Epilogue::kAdd ? 1 : kRows;
    kernels.multiply({weight,
                      source.data(),
                      epilogue,
                      0.7f,
                      Rows{input.data(), kStride},
                      nullptr,
                      Rows{output.data(), kStride},
                      0,
                      rows,
                      0,
                      kTilePanels,
                      nullptr,
                      {epilogue == Epilogue::kGate ? Curve::kSilu : Curve::kNone}});
    results.insert(results.end(), output.begin(), output.end());
  }
  unpack_row(kernels, weight, 1, 0.7f, output.data());
  results.insert(results.end(), output.begin(), output.end());
}

// Any bytes are codes, and these are scales too. The first output and input would show saturation.
void probe_codes(const Kernels& kernels, Dtype dtype, int bits, Dtype scales,
                 std::vector<float> source, std::vector<float>& results) {
  Coding coding{};
  coding.bits = bits, coding.has_table = scales == Dtype::kPower;
  std::memcpy(coding.table, source.data(), sizeof coding.table);
  coding.planes[kScales] = {scales, bits == 6 ? kLanes : kCodedUnit};
  if (bits == 5) coding.planes[kOffsets] = {Dtype::kInt8, kCodedUnit};
  lay_out(coding, dtype, kWidth);
  Matrix weight{nullptr, dtype, kLanes, kWidth, &coding};
  const size_t row_bytes = coded_row_bytes(coding, kWidth);
  std::vector<std::byte> rows(kLanes * row_bytes), packed(matrix_bytes(weight));
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = std::byte(i < kWidth ? 254 : i * 37 % (i % row_bytes < kWidth ? 251 : 61));
  }
  pack_codes(coding, {rows.data(), dtype, kLanes, kWidth}, {packed, dtype, 0, 1, 0});
  weight.data = packed.data();
  std::fill_n(source.begin(), kWidth, 1);
  const Buffer input(2, input_floats(weight)), scratch(1, kLinearScratchFloats);
  for (int row = 0; row < 2; ++row) {
    if (is_quantized(dtype)) kernels.quantize_input(weight, &source[row * kStride], input.row(row));
  }
  std::vector<float> output(2 * kLanes + kWidth);
  kernels.multiply({weight,
                    nullptr,
                    Epilogue::kStore,
                    1,
                    is_quantized(dtype) ? input.rows() : Rows{source.data(), kStride},
                    nullptr,
                    {output.data(), kLanes},
                    0,
                    2,
                    0,
                    1,
                    scratch.row(0)});
  unpack_row(kernels, weight, 1, 0.7f, &output[2 * kLanes]);
  results.insert(results.end(), output.begin(), output.end());
}

void probe_attention(const Kernels& kernels, Dtype dtype, const std::vector<float>& source,
                     std::vector<float>& results) {
  constexpr int kBlockTokens = 32, kBlockSize = 2 * kBlockTokens * kWidth;
  std::vector<uint16_t> cache(kBlockSize + kLanes);
  if (dtype == Dtype::kInt8) {
    auto* bytes = reinterpret_cast<int8_t*>(cache.data());
    results.push_back(kernels.quantize_head(source.data(), kBlockSize - 3, bytes));
    std::vector<float> scales(2 * kBlockTokens);
    kernels.scale(source.data(), 0.01f, 2 * kBlockTokens, scales.data());
    std::memcpy(bytes + kBlockSize, scales.data(), scales.size() * sizeof(float));
  } else if (dtype == Dtype::kFloat8) {
    kernels.narrow_to_f8(source.data(), 500, kBlockSize - 3,
                         reinterpret_cast<uint8_t*>(cache.data()));
  } else {
    kernels.narrow(source.data(), kBlockSize - 3, cache.data());
  }
  const float* queries[kManyRows];
  int32_t lengths[kManyRows];
  const int32_t blocks[] = {0};
  std::vector<float> panels(panel_floats(kWidth));
  std::vector<float> output(2 * (kManyRows + 1) * kStride);
  Partial partials[2];
  for (int half = 0; half < 2; ++half) {
    const int rows = half ? kManyRows : kRows;
    for (int row = 0; row < rows; ++row) {
      queries[row] = source.data() + row * kStride + half;
      lengths[row] = 13 + row;
    }
    float* base = output.data() + half * (kManyRows + 1) * kStride;
    partials[half] = {base, base + 2 * kLanes, {base + kStride, kStride}};
    const Piece piece{reinterpret_cast<std::byte*>(cache.data()), blocks, 0, lengths[rows - 1]};
    kernels.attend({queries,
                    lengths,
                    rows,
                    kWidth,
                    0.9f,
                    dtype,
                    piece,
                    {},
                    0,
                    kBlockTokens,
                    panels.data(),
                    partials[half]});
  }
  kernels.fold(partials[0], partials[1], kRows, kWidth);
  results.insert(results.end(), output.begin(), output.end());
}

// Keys and values are in no meaningful order, which suits a comparison as well as any.
void probe_word_attention(const Kernels& kernels, Dtype dtype, const std::vector<float>& source,
                          std::vector<float>& results) {
  constexpr int kBlockTokens = 32, kSize = kWidth + 1, kCodes = 2 * kBlockTokens * kSize;
  std::vector<int16_t> cache(kCodes + 4 * kBlockTokens);
  const float scale = kernels.quantize_value(source.data(), kCodes, cache.data());
  const std::vector<float> scales(2 * kBlockTokens, scale);
  auto* head = reinterpret_cast<std::byte*>(cache.data());
  std::memcpy(head + kCodes * element_bytes(dtype), scales.data(), scales.size() * sizeof(float));
  std::vector<float> words(kRows * kStride), panels(panel_floats(kSize)),
      output((kRows + 1) * kStride);
  const float* queries[kRows];
  int32_t lengths[kRows];
  for (int row = 0; row < kRows; ++row) {
    float* query = &words[row * kStride];
    query[word_floats(kSize)] = kernels.quantize_words(&source[row * kStride], kSize, kSize,
                                                       reinterpret_cast<int16_t*>(query));
    queries[row] = query;
    lengths[row] = 13 + row;
  }
  const int32_t block = 0;
  kernels.attend_in_words({.queries = queries,
                           .lengths = lengths,
                           .row_count = kRows,
                           .head_dim = kSize,
                           .scale = 0.9f,
                           .dtype = dtype,
                           .piece = {head, &block, 0, lengths[kRows - 1]},
                           .next = {},
                           .block_stride = 0,
                           .block_tokens = kBlockTokens,
                           .panels = panels.data(),
                           .result = {&output[0], &output[kLanes], {&output[kStride], kStride}}});
  results.insert(results.end(), output.begin(), output.end());
}

void probe_recurrent(const Kernels& kernels, std::vector<float> source,
                     std::vector<float>& results) {
  constexpr int kKeys = 5, kTaps = 3;
  std::vector<float> state(kKeys * kStride), output(kRows * kStride);
  const auto rows = [&](int first) { return Rows{&source[first * kStride], kStride}; };
  kernels.convolve({rows(0),
                    kRows,
                    kWidth,
                    kTaps,
                    rows(10).data,
                    kStride,
                    nullptr,
                    {Curve::kGelu},
                    nullptr,
                    state.data()});
  kernels.recur({rows(20),
                 rows(30),
                 rows(0),
                 {output.data(), kStride},
                 rows(40),
                 kRows,
                 kKeys,
                 kWidth,
                 true,
                 state.data(),
                 state.data()});
  results.insert(results.end(), output.begin(), output.end());
}

std::vector<float> probe(const Kernels& kernels) {
  const std::vector<float> source = noise(kStride * kStride);
  std::vector<float> results(kWidth);
  kernels.rms_norm(source.data(), &source[kStride], 1e-5f, kWidth, results.data());
  results.insert(results.end(), source.begin(), source.begin() + kWidth);
  kernels.turn_pairs(&results[kWidth], &source[kStride], kWidth / 2);
  kernels.add_scaled(source.data(), 0.7f, kWidth, &results[kWidth]);
  results.push_back(static_cast<float>(kernels.find_maximum(source.data(), kWidth)));
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16, Dtype::kInt8,
                      Dtype::kInt4, Dtype::kInt16}) {
    probe_linear(kernels, dtype, source, results);
  }
  for (int bits : {4, 5, 6, 8})
    probe_codes(kernels, Dtype::kCoded, bits, Dtype::kFloat16, source, results);
  probe_codes(kernels, Dtype::kCoded, 4, Dtype::kPower, source, results);
  probe_codes(kernels, Dtype::kFloat8, 8, Dtype::kFloat8, source, results);
  for (Dtype dtype : {Dtype::kFloat16, Dtype::kFloat8, Dtype::kInt8})
    probe_attention(kernels, dtype, source, results);
  for (Dtype dtype : {Dtype::kInt16, Dtype::kInt8}) {
    probe_word_attention(kernels, dtype, source, results);
  }
  probe_recurrent(kernels, source, results);
  return results;
}

}  // namespace

bool matches_scalar(const Kernels& kernels) {
  const StandardFloatMode mode;
  static const std::vector<float> expected = probe(*supported_targets().back());
  const std::vector<float> actual = probe(kernels);
  return std::memcmp(expected.data(), actual.data(), expected.size() * sizeof(float)) == 0;
}

}  // namespace tierline
