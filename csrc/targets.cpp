#include "targets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tierline {

extern const FloatKernels scalar_float_kernels, avx2_float_kernels, avx512_float_kernels,
    neon_float_kernels;
extern const IntegerKernels scalar_integer_kernels, avx2_integer_kernels, avx512_integer_kernels,
    avx512_vnni_integer_kernels, neon_integer_kernels, neon_dot_integer_kernels,
    neon_i8mm_integer_kernels;

namespace {

#if TIERLINE_WIDEST == 0
void add_vector_targets(std::vector<Kernels>&) {}
#elif defined(__x86_64__)
void add_vector_targets(std::vector<Kernels>& targets) {
  unsigned a = 0, b = 0, features = 0, d = 0;
  __get_cpuid(1, &a, &b, &features, &d);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(features & bit_F16C))
    return;
#if TIERLINE_WIDEST == 512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      targets.push_back({avx512_float_kernels, avx512_vnni_integer_kernels, "avx512_vnni"});
    }
    targets.push_back({avx512_float_kernels, avx512_integer_kernels, "avx512"});
  }
#endif
  targets.push_back({avx2_float_kernels, avx2_integer_kernels, "avx2"});
}
#elif defined(__aarch64__)
#if defined(__APPLE__)
bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}
bool has_dot_product() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_matrix_product() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool has_matrix_product() { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#else
bool has_dot_product() { return false; }
bool has_matrix_product() { return false; }
#endif

void add_vector_targets(std::vector<Kernels>& targets) {
  if (has_dot_product()) {
    if (has_matrix_product()) {
      targets.push_back({neon_float_kernels, neon_i8mm_integer_kernels, "neon_i8mm"});
    }
    targets.push_back({neon_float_kernels, neon_dot_integer_kernels, "neon_dot"});
  }
  targets.push_back({neon_float_kernels, neon_integer_kernels, "neon"});
}
#else
void add_vector_targets(std::vector<Kernels>&) {}
#endif

}  // namespace

std::vector<const Kernels*> supported_targets() {
  static const std::vector<Kernels> targets = [] {
    std::vector<Kernels> found;
    add_vector_targets(found);
    found.push_back({scalar_float_kernels, scalar_integer_kernels, "scalar"});
    return found;
  }();
  std::vector<const Kernels*> pointers;
  for (const Kernels& kernels : targets) pointers.push_back(&kernels);
  return pointers;
}

}  // namespace tierline
