// The first tier's memory, which the caller owns.
#pragma once

#include <span>

#include "matrix.h"

namespace tierline {

// float32, float16 or int8, as [block][layer][KV head][keys, values], so that a block is one run of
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

  // One token's key and value in one head.
  size_t token_bytes() const {
    return 2 * (head_dim * element_bytes(dtype) + (dtype == Dtype::kInt8 ? sizeof(float) : 0));
  }
  size_t block_bytes() const { return token_bytes() * block_tokens * kv_heads * layers; }
  std::byte* head(int block, int layer, int kv_head) const {
    const size_t heads_before = (static_cast<size_t>(block) * layers + layer) * kv_heads + kv_head;
    return memory.data() + heads_before * token_bytes() * block_tokens;
  }
};

}  // namespace tierline
