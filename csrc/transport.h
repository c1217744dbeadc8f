// Moves bytes between ranks. It never computes, so the number of ranks changes no result.
#pragma once

#include <cstddef>
#include <span>

namespace tierline {

struct Message {
  int rank;
  std::span<std::byte> bytes;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Returns once every message has left or arrived, or throws. Messages between two ranks keep
  // their order.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
};

}  // namespace tierline
