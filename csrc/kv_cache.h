// The first tier's memory, which the caller owns.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"

namespace tierline {

// Keys and values are float32, float16, float8, int16 or int8, and recurrent state is float32. A
// block is one run of bytes. The memory extends kLanes elements past the last block.
struct KvCache {
  std::span<std::byte> memory;
  Dtype dtype;
  int block_count;
  int block_tokens;
  size_t block_bytes;
  bool in_words = false;  // whether attention multiplies in int16; an int16 cache needs that
  std::vector<int> windows = {0};  // for each of a request's block tables; 0 is full attention
  int state_blocks = 0;            // that one recurrent state fills

  // A state has two more: the blocks that a span reads, and those that it writes.
  int table_count() const { return static_cast<int>(windows.size()) + (state_blocks > 0 ? 2 : 0); }
};

// The first position that a query sees.
constexpr int window_start(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// One layer's part of the blocks of one table, as [KV head][keys, values]. AttentionCall describes
// a head.
struct CacheLayer {
  std::byte* start;  // in block 0
  Dtype dtype;
  int block_tokens;
  size_t block_bytes;
  int kv_heads;
  int head_dim;
  bool keys_are_values = false;
  int table = 0, window = 0;
  float key_scale = 1, value_scale = 1;  // by which float8 keys and values were divided

  // What turns the numbers that attention reads back into keys or values.
  float restoring(float scale) const { return dtype == Dtype::kFloat8 ? scale / kFloat8Share : 1; }

  // One token's key and value in one head.
  size_t token_bytes() const {
    const size_t one = head_dim * element_bytes(dtype) + (is_quantized(dtype) ? sizeof(float) : 0);
    return keys_are_values ? one : 2 * one;
  }
  size_t bytes_in_block() const { return token_bytes() * block_tokens * kv_heads; }
  std::byte* head(int block, int kv_head) const {
    return start + block * block_bytes + kv_head * token_bytes() * block_tokens;
  }
};

}  // namespace tierline
