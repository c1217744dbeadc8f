// The first tier's memory, which the caller owns.
#pragma once

#include <span>

#include "matrix.h"

namespace tierline {

// float16 or float32, as [block][layer][KV head][keys, values], so that a block is one run of
// bytes. AttentionCall describes a head's layout. The memory extends kLanes elements past the last
// block.
struct KvCache {
  std::span<std::byte> memory;
  Dtype dtype;
  int block_count;
  int block_tokens;
  int layers;
  int kv_heads;
  int head_dim;

  // Strides count elements.
  size_t head_stride() const { return size_t{2} * block_tokens * head_dim; }
  size_t block_stride() const { return head_stride() * kv_heads * layers; }
  std::byte* head(int block, int layer, int kv_head) const {
    const size_t heads_before = (static_cast<size_t>(block) * layers + layer) * kv_heads + kv_head;
    return memory.data() + heads_before * head_stride() * element_bytes(dtype);
  }
};

}  // namespace tierline
