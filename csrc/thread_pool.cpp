#include "thread_pool.h"

#include <chrono>

#include "float_mode.h"
#include "require.h"

namespace tierline {
namespace {

constexpr int kSpins = 200;
// Long enough to bridge the Python between two steps.
constexpr std::chrono::microseconds kYieldTime{1000};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

int checked_size(int size) {
  require(size > 0, "a pool needs at least one thread");
  return size;
}

}  // namespace

void Barrier::arrive_and_wait() {
  const uint32_t generation = generation_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == parties_) {
    arrived_.store(0, std::memory_order_relaxed);
    generation_.fetch_add(1);
    generation_.notify_all();
    return;
  }
  const auto released = [&] { return generation_.load(std::memory_order_acquire) != generation; };
  for (int spin = 0; spin < kSpins; ++spin) {
    if (released()) return;
    relax();
  }
  const auto deadline = std::chrono::steady_clock::now() + kYieldTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (released()) return;
    std::this_thread::yield();
  }
  generation_.wait(generation);
}

ThreadPool::ThreadPool(int size)
    : size_(checked_size(size)),
      barrier_(size),
      progress_(size),
      scratch_(size, kLinearScratchFloats) {
  const auto announce = [&](int outcome) {
    launch_.store(outcome);
    launch_.notify_all();
  };
  try {
    for (int index = 1; index < size; ++index) {
      threads_.emplace_back(&ThreadPool::serve, this, index);
    }
  } catch (...) {
    announce(-1);
    for (std::thread& thread : threads_) thread.join();
    throw;
  }
  announce(1);
}

ThreadPool::~ThreadPool() {
  job_ = nullptr;
  barrier_.arrive_and_wait();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(const std::function<void(Worker&)>& job) {
  job_ = &job;
  for (Progress& progress : progress_) progress.taken[0].store(0, std::memory_order_relaxed);
  barrier_.arrive_and_wait();
  work(0);
}

void ThreadPool::serve(int index) {
  launch_.wait(0);
  if (launch_.load() < 0) return;
  while (true) {
    barrier_.arrive_and_wait();
    if (job_ == nullptr) return;
    work(index);
  }
}

void ThreadPool::work(int index) {
  const StandardFloatMode mode;
  Worker worker(*this, index);
  (*job_)(worker);
  barrier_.arrive_and_wait();
}

}  // namespace tierline
