// Where a step's time goes.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "matrix.h"
#include "thread_pool.h"

namespace tierline {

// The bytes of weights or cache that are read, and the multiplications and additions on them.
struct Work {
  int64_t bytes = 0, operations = 0;

  static Work of_product(const Matrix& weight, int rows) {
    return {rows > 0 ? static_cast<int64_t>(matrix_bytes(weight)) : 0,
            int64_t{2} * rows * weight.outputs * weight.inputs};
  }
  void operator+=(const Work& other) { bytes += other.bytes, operations += other.operations; }
};

struct Cost {
  double seconds = 0, waiting_seconds = 0;  // means over the threads; the first includes the second
  Work work;
};

// Adds up costs in numbered entries. Until the first take(), it reads no clock.
class Profile {
 public:
  Profile(ThreadPool& pool, size_t entries) : pool_(pool), entries_(entries) {}

  // `run` ends with a barrier, and returns its Work if it has any to speak of.
  template <class Run>
  void measure(Worker& worker, size_t entry, Run run) {
    if (by_thread_.empty()) return void(run());
    const double started = seconds_now(), waited = worker.waited();
    Cost& cost = by_thread_[worker.index()][entry];
    if constexpr (std::is_void_v<decltype(run())>) {
      run();
    } else {
      cost.work += run();
    }
    cost.seconds += seconds_now() - started;
    cost.waiting_seconds += worker.waited() - waited;
  }

  // The costs since the last call. Called outside the pool.
  std::vector<Cost> take() {
    std::vector<Cost> totals(entries_);
    for (const std::vector<Cost>& own : by_thread_) {
      for (size_t entry = 0; entry < entries_; ++entry) {
        totals[entry].seconds += own[entry].seconds / pool_.size();
        totals[entry].waiting_seconds += own[entry].waiting_seconds / pool_.size();
        totals[entry].work = own[entry].work;  // every thread counts the whole
      }
    }
    by_thread_.assign(pool_.size(), std::vector<Cost>(entries_));
    pool_.time_waits();
    return totals;
  }

 private:
  ThreadPool& pool_;
  const size_t entries_;
  std::vector<std::vector<Cost>> by_thread_;
};

}  // namespace tierline
