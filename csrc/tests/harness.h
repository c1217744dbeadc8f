// Just enough of a test runner to need no library under a cross compiler or a sanitizer.
#pragma once

#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace tierline::tests {

bool add_test(const char* name, void (*body)());

#define TEST(name)                                                  \
  void name();                                                      \
  [[maybe_unused]] const bool name##_added = add_test(#name, name); \
  void name()

#define CHECK(...) \
  ((__VA_ARGS__)   \
       ? void()    \
       : throw std::runtime_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #__VA_ARGS__))

template <class Error, class Function>
bool throws(Function function) {
  try {
    function();
  } catch (const Error&) {
    return true;
  }
  return false;
}

// The same values with every standard library, which its distributions do not promise.
inline std::vector<float> random_floats(std::mt19937& random, size_t count, float spread = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<float>(random() >> 8) * 0x1p-23f - 1) * spread;
  return values;
}

inline bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

}  // namespace tierline::tests
