#pragma once

#include <cfenv>

namespace tierline {

// Rounds to nearest and keeps subnormal numbers while it lives. Other libraries in the process may
// have changed either for the thread, and results must not depend on that.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  std::fenv_t saved_;
};

}  // namespace tierline
