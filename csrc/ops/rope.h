// Rotates queries and keys, and stores keys and values.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "kv_cache.h"
#include "pass.h"
#include "program.h"
#include "thread_pool.h"

namespace tierline {

class Rope {
 public:
  Rope(const Kernels& kernels, const Program& program, const KvCache& cache, int pass_rows);

  // Works out the pass's angles, which all layers share.
  void prepare(Worker& worker, const Pass& pass);
  void run(Worker& worker, const Pass& pass, const RopeStore& op, const Buffer& heads) const;

 private:
  void prefetch_keys(int block, int layer, int slot) const;
  void rotate(float* head, std::span<const float> norm, float epsilon, int row) const;
  template <class Element>
  void store(const float* key, const float* value, Element* cached, int slot) const;
  void store_quantized(const float* key, const float* value, int8_t* cached, int slot) const;
  template <class Element>
  void store_key(const Element* key, Element* cached, int slot) const;
  void convert(const float* from, int count, uint16_t* to) const {
    kernels_.narrow(from, count, to);
  }
  void convert(const float* from, int count, float* to) const { std::copy_n(from, count, to); }

  const Kernels& kernels_;
  const Program& program_;
  const KvCache& cache_;
  Buffer turns_;  // for each row, the cosines and then the sines
};

}  // namespace tierline
