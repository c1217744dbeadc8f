#include "mpi_transport.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "require.h"

namespace tierline {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// MPI's own waits spin for ever, which starves a rank that shares the core.
void back_off(Clock::duration waited) {
  if (waited > 3ms) {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 1ms));
  } else if (waited > 5us) {
    std::this_thread::yield();
  }
}

void check(int code) {
  if (code != 0) throw std::runtime_error("MPI failed with error code " + std::to_string(code));
}

template <class Handle>
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const MpiLibrary& library) : library_(library) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    requests_.clear();
    for (const Message& message : receives) post(library_.irecv, message);
    for (const Message& message : sends) post(library_.isend, message);
    const auto test = reinterpret_cast<int (*)(Handle*, int*, void*)>(library_.test);
    const Clock::time_point start = Clock::now();
    for (size_t next = 0; next < requests_.size();) {
      int done = 0;
      uint64_t status[16];  // larger than any library's MPI_Status
      check(test(&requests_[next], &done, status));
      done ? void(++next) : back_off(Clock::now() - start);
    }
  }

 private:
  void post(uintptr_t function, const Message& message) {
    require(message.bytes.size() <= std::numeric_limits<int>::max(), "a message is too long");
    const auto start =
        reinterpret_cast<int (*)(void*, int, Handle, int, int, Handle, Handle*)>(function);
    check(start(message.bytes.data(), static_cast<int>(message.bytes.size()),
                static_cast<Handle>(library_.byte_type), message.rank, 0,
                static_cast<Handle>(library_.communicator), &requests_.emplace_back()));
  }

  const MpiLibrary library_;
  std::vector<Handle> requests_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const MpiLibrary& library) {
  if (library.handle_bytes == sizeof(int)) return std::make_unique<MpiTransport<int>>(library);
  require(library.handle_bytes == sizeof(uintptr_t), "MPI's handles have an unknown size");
  return std::make_unique<MpiTransport<uintptr_t>>(library);
}

}  // namespace tierline
