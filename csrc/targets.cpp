#include "targets.h"

#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "float_mode.h"
#include "half.h"
#include "packing.h"

namespace tierline {

extern const Kernels scalar_kernels, avx2_kernels, avx512_kernels, neon_kernels;

namespace {

// The probe's sizes are odd so that every tail is taken.
constexpr int kRows = 7, kWidth = 37, kStride = 64;

std::vector<float> noise(size_t count) {
  std::vector<float> values(count);
  uint32_t state = 1;
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 8) * 0x1p-23f - 1.0f;
  }
  return values;
}

void probe_linear(const Kernels& kernels, std::vector<float>& source, std::vector<float>& results) {
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
    Matrix weight{nullptr, dtype, kStride, kWidth};
    std::vector<std::byte> packed(matrix_bytes(weight));
    pack_rows({reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, kStride, kWidth},
              {packed, dtype, 0, 1, 0});
    weight.data = packed.data();
    std::vector<float> output(kRows * kStride);
    for (Epilogue epilogue : {Epilogue::kStore, Epilogue::kResidual, Epilogue::kGate}) {
      for (int rows : {kRows, 1}) {
        kernels.linear({weight, source.data(), epilogue, 0.7f, Rows{source.data(), kStride},
                        nullptr, Rows{output.data(), kStride}, 0, rows, 0, kTilePanels});
        results.insert(results.end(), output.begin(), output.end());
      }
    }
  }
}

void probe_attention(const Kernels& kernels, const std::vector<float>& source,
                     std::vector<float>& results) {
  constexpr int kBlockTokens = 32, kBlockSize = 2 * kBlockTokens * kWidth;
  std::vector<uint16_t> cache(kBlockSize + kLanes), key_panels(kTilePanels * kLanes * kWidth);
  kernels.narrow(source.data(), kBlockSize - 3, cache.data());
  const float* queries[kRows];
  int32_t lengths[kRows];
  const int32_t blocks[] = {0};
  std::vector<float> scores(kRows * kScoreStride), output(2 * (kRows + 1) * kStride);
  Partial partials[2];
  for (int half = 0; half < 2; ++half) {
    for (int row = 0; row < kRows; ++row) {
      queries[row] = source.data() + row * kStride + half;
      lengths[row] = 13 + 3 * row;
    }
    float* base = output.data() + half * (kRows + 1) * kStride;
    partials[half] = {base, base + kLanes, {base + kStride, kStride}};
    kernels.attend({queries, lengths, kRows, kWidth, 0.9f, Dtype::kFloat16, cache.data(),
                    kBlockSize, kBlockTokens, blocks, 0, scores.data(), key_panels.data(),
                    partials[half]});
  }
  kernels.fold(partials[0], partials[1], kRows, kWidth);
  results.insert(results.end(), output.begin(), output.end());
}

std::vector<float> probe(const Kernels& kernels) {
  std::vector<float> source = noise(kStride * kStride), results(kWidth);
  kernels.rms_norm(source.data(), source.data() + kStride, 1e-5f, kWidth, results.data());
  probe_linear(kernels, source, results);
  probe_attention(kernels, source, results);
  return results;
}

}  // namespace

std::vector<const Kernels*> supported_targets() {
  std::vector<const Kernels*> targets;
#if defined(__x86_64__)
  unsigned a = 0, b = 0, features = 0, d = 0;
  __get_cpuid(1, &a, &b, &features, &d);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C)) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      targets.push_back(&avx512_kernels);
    }
    targets.push_back(&avx2_kernels);
  }
#elif defined(__aarch64__)
  targets.push_back(&neon_kernels);
#endif
  targets.push_back(&scalar_kernels);
  return targets;
}

bool matches_scalar(const Kernels& kernels) {
  const StandardFloatMode mode;
  const std::vector<float> expected = probe(scalar_kernels), actual = probe(kernels);
  return std::memcmp(expected.data(), actual.data(), expected.size() * sizeof(float)) == 0;
}

}  // namespace tierline
