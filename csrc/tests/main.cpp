#include <cstdio>

#include "targets.h"
#include "tests/harness.h"

namespace tierline::tests {
namespace {

auto& all_tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  all_tests().emplace_back(name, body);
  return true;
}

}  // namespace tierline::tests

// Runs the tests whose names contain the argument, or all of them.
int main(int count, char** arguments) {
  for (const auto* kernels : tierline::supported_targets()) {
    std::printf("target %s\n", kernels->name);
  }
  int failures = 0;
  for (const auto& [name, body] : tierline::tests::all_tests()) {
    if (count > 1 && std::strstr(name, arguments[1]) == nullptr) continue;
    try {
      body();
      std::printf("ok %s\n", name);
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name, error.what());
      ++failures;
    }
  }
  return failures > 0;
}
