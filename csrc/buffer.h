#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "kernels/table.h"

namespace tierline {

// Zeroed rows of floats, aligned to cache lines. Large buffers take memory only as rows are used.
class Buffer {
 public:
  Buffer(int rows, int width) : width_(width), stride_(stride_for(width)) {
    const size_t bytes = stride_ * rows * sizeof(float);
    size_t space = bytes + kLineBytes;
    storage_.reset(std::calloc(space, 1));
    void* start = storage_.get();
    if (start == nullptr) throw std::bad_alloc();
    data_ = static_cast<float*>(std::align(kLineBytes, bytes, start, space));
  }

  int width() const { return width_; }
  float* row(int index) const { return data_ + index * stride_; }
  Rows rows(int first_column = 0) const { return {data_ + first_column, stride_}; }

  // An odd number of cache lines, so that the rows of a tile never compete for one cache set.
  // There is room for a vector that starts at any column.
  static size_t stride_for(int width) {
    return static_cast<size_t>((ceil_div(width, kLanes) + 1) | 1) * kLanes;
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  int width_;
  size_t stride_;
  std::unique_ptr<void, Free> storage_;
  float* data_;
};

}  // namespace tierline
