// Threads that walk the same operations together.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "buffer.h"

namespace tierline {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Spins briefly, then yields, then sleeps, so that idle threads leave their cores to others.
class Barrier {
 public:
  explicit Barrier(int parties) : parties_(parties) {}
  void arrive_and_wait();

 private:
  const int parties_;
  alignas(64) std::atomic<int> arrived_{0};
  alignas(64) std::atomic<uint32_t> generation_{0};
};

class Worker;

class ThreadPool {
 public:
  // The thread that calls run() is one of the `size`.
  explicit ThreadPool(int size);
  ~ThreadPool();

  int size() const { return size_; }

  // Calls the job on every thread and returns when all have finished. The job must not throw.
  void run(const std::function<void(Worker&)>& job);

  // From now on no work is handed out, so a running job ends soon. Safe from any thread.
  void cancel() { cancelled_.store(true); }
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }

  // From the next job on, workers count how long they wait for each other.
  void time_waits() { timed_ = true; }

 private:
  friend class Worker;
  // Loops alternate between two counters, so that one can be cleared while the other is in use.
  struct alignas(64) Progress {
    std::atomic<int> taken[2] = {};
  };

  void serve(int index);
  void work(int index);

  const int size_;
  Barrier barrier_;
  std::vector<Progress> progress_;
  Buffer scratch_;  // a row for each thread
  std::vector<std::thread> threads_;
  const std::function<void(Worker&)>* job_ = nullptr;  // null tells the threads to leave
  std::atomic<int> launch_{0};                         // 1 once all threads exist, -1 on failure
  std::atomic<bool> cancelled_{false};
  bool timed_ = false;
};

// One thread's view of a job. Every thread must make the same calls; each ends with a barrier.
class Worker {
 public:
  Worker(ThreadPool& pool, int index) : pool_(pool), index_(index) {}

  int index() const { return index_; }
  int team_size() const { return pool_.size_; }
  float* scratch() const { return pool_.scratch_.row(index_); }  // for a LinearCall
  double waited() const { return waited_; }

  // For items of like cost. A thread works through a range of its own, so that it reads memory in
  // order, and then helps its neighbours.
  template <class Visit>
  void share(int count, Visit visit) {
    constexpr int kRangesVisited = 4;
    const int size = team_size();
    for (int offset = 0; offset < std::min(size, kRangesVisited); ++offset) {
      const int owner = (index_ + offset) % size;
      drain(owner, static_cast<int>(int64_t{count} * owner / size),
            static_cast<int>(int64_t{count} * (owner + 1) / size), visit);
    }
    finish_loop();
  }

  // For items of unlike cost, which are handed out in order.
  template <class Visit>
  void share_in_order(int count, Visit visit) {
    drain(0, 0, count, visit);
    finish_loop();
  }

  // The same, but visit(item, next) also learns what this thread takes next, or -1. Near the end no
  // item is taken ahead, so that the threads finish together.
  template <class Visit>
  void share_looking_ahead(int count, Visit visit) {
    std::atomic<int>& taken = pool_.progress_[0].taken[parity_];
    const auto take = [&] { return taken.fetch_add(1, std::memory_order_relaxed); };
    for (int item = take(); item < count && !pool_.cancelled();) {
      const bool ahead = item >= team_size() && item + 4 * team_size() < count;
      const int next = ahead ? take() : -1;
      visit(item, next < count ? next : -1);
      item = ahead ? next : take();
    }
    finish_loop();
  }

  // For short work on each row, in runs long enough to be worth handing out.
  template <class Visit>
  void share_rows(int count, Visit visit) {
    const int run = std::clamp(count / team_size(), 1, 16);
    share((count + run - 1) / run, [&](int item) {
      for (int row = item * run; row < std::min(count, (item + 1) * run); ++row) visit(row);
    });
  }

  // For work that stays on the thread that called run().
  template <class Visit>
  void alone(Visit visit) {
    if (index_ == 0 && !pool_.cancelled()) visit();
    finish_loop();
  }

 private:
  template <class Visit>
  void drain(int owner, int begin, int end, Visit& visit) {
    std::atomic<int>& taken = pool_.progress_[owner].taken[parity_];
    while (begin < end && !pool_.cancelled()) {
      const int item = begin + taken.fetch_add(1, std::memory_order_relaxed);
      if (item >= end) break;
      visit(item);
    }
  }

  void finish_loop() {
    parity_ ^= 1;
    pool_.progress_[index_].taken[parity_].store(0, std::memory_order_relaxed);
    const double arrived = pool_.timed_ ? seconds_now() : 0;
    pool_.barrier_.arrive_and_wait();
    if (pool_.timed_) waited_ += seconds_now() - arrived;
  }

  ThreadPool& pool_;
  const int index_;
  int parity_ = 0;
  double waited_ = 0;
};

}  // namespace tierline
