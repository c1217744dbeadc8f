// Rotates queries and keys, and stores keys and values.
#pragma once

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
  void rotate(float* head, std::span<const float> norm, float epsilon, int row) const;
  void store(const float* key, const float* value, uint16_t* cached, int slot) const;

  const Kernels& kernels_;
  const Program& program_;
  const KvCache& cache_;
  Buffer turns_;  // for each row, the cosines and then the sines
};

}  // namespace tierline
