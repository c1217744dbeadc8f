#include "workspace.h"

#include "require.h"

namespace tierline {

Workspace::Workspace(const Kernels& target, const KvCache& cache, const Limits& sizes,
                     const Shard& held, Exchanger& exchanging)
    : kernels(target),
      limits(sizes),
      shard(held),
      exchanger(exchanging),
      scratch(sizes.threads, kLinearScratchFloats),
      cache_(cache) {}

const Buffer& Workspace::buffer(const Value& record) {
  const int width = record["width"].integer();
  require(width > 0, "a buffer has no columns");
  return buffers_.try_emplace({record["name"].text(), width}, limits.pass_rows, width)
      .first->second;
}

void Workspace::require_body() const { require(!in_head_, "it cannot run in the head"); }

const Pass& Workspace::pass() const {
  require_body();
  return pass_;
}

const std::vector<int>& Workspace::selected_rows() const {
  require(in_head_, "it runs only in the head");
  return selected_rows_;
}

void Workspace::will_write_cache() {
  require_body();
  writes_cache_ = true;
}

CacheLayer Workspace::cache_layer(const Value& place, const Heads& heads,
                                  bool keys_are_values) const {
  require_body();
  const int table = place["table"].integer(), offset = place["offset"].integer();
  require(within(table, std::ssize(cache_.windows)) && within(offset, cache_.block_bytes),
          "its place is outside the cache");
  require(!(keys_are_values && cache_.in_words), "keys that are values cannot be words");
  const CacheLayer layer{.start = cache_.memory.data() + offset,
                         .dtype = cache_.dtype,
                         .block_tokens = cache_.block_tokens,
                         .block_bytes = cache_.block_bytes,
                         .kv_heads = heads.kv,
                         .head_dim = heads.size,
                         .keys_are_values = keys_are_values,
                         .table = table,
                         .window = cache_.windows[table],
                         .key_scale = place["key_scale"].number(),
                         .value_scale = place["value_scale"].number()};
  require(layer.key_scale > 0 && layer.value_scale > 0, "its cache's scales should be positive");
  require(offset + layer.bytes_in_block() <= cache_.block_bytes, "a block is too small for it");
  return layer;
}

StateUnit Workspace::state_unit(const Value& place, int floats) const {
  const int index = place["block"].integer(), offset = place["offset"].integer();
  require(within(index, cache_.state_blocks) && offset >= 0 && offset % sizeof(float) == 0 &&
              offset + floats * sizeof(float) <= cache_.block_bytes,
          "its state is outside the cache");
  return {cache_.memory.data() + offset, cache_.block_bytes, index,
          static_cast<int>(cache_.windows.size())};
}

}  // namespace tierline
