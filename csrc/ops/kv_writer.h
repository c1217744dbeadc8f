// Puts a row's keys and values in the cache, in the layout that AttentionCall describes.
#pragma once

#include <algorithm>

#include "require.h"
#include "workspace.h"

namespace tierline {

class KvWriter {
 public:
  KvWriter(const Workspace& workspace, const CacheLayer& cache)
      : kernels_(workspace.kernels),
        pass_(workspace.pass()),
        scratch_(workspace.scratch),
        cache_(cache),
        size_(cache.head_dim),
        tokens_(cache.block_tokens),
        lanes_(std::min(kLanes, tokens_)) {
    require(size_ <= scratch_.width() && (cache.dtype != Dtype::kInt16 || size_ % 2 == 0),
            "the cache cannot hold heads of this size");
  }

  // Keys have outlying dimensions. Mixing them, and the queries' too, changes no score. Call this
  // on both. It is its own inverse.
  void mix(float* head) const {
    if (cache_.dtype == Dtype::kInt8) kernels_.rotate(head, size_);
  }

  // A key touches every line of its panel, and stores alone would wait for them one by one.
  void prefetch_keys(int row) const {
    const int slot = pass_.rows[row].position % tokens_;
    if (pass_.rows[row].continues && slot % kLanes != 0) return;
    const size_t row_bytes = size_ * element_bytes(cache_.dtype);
    for (int head = 0; head < cache_.kv_heads; ++head) {
      const std::byte* panel = cached(row, head) + slot / lanes_ * lanes_ * row_bytes;
      for (size_t at = 0; at < lanes_ * row_bytes; at += kLineBytes) {
        __builtin_prefetch(panel + at, 1, 2);
      }
    }
  }

  // The value is null where the keys are the values.
  void store(int row, int head, const float* key, const float* value, int thread) const {
    const Place place{cached(row, head), pass_.rows[row].position % tokens_, scratch_.row(thread)};
    if (cache_.dtype == Dtype::kInt16) return store_words(key, value, place);
    if (cache_.dtype == Dtype::kInt8) return store_as<int8_t>(key, value, place);
    if (cache_.dtype == Dtype::kFloat16) return store_as<uint16_t>(key, value, place);
    if (cache_.dtype == Dtype::kFloat8) return store_as<uint8_t>(key, value, place);
    store_as<float>(key, value, place);
  }

 private:
  struct Place {
    std::byte* head;
    int slot;
    float* spare;
  };

  std::byte* cached(int row, int head) const {
    return cache_.head(pass_.block_of(row, cache_.table, pass_.rows[row].position / tokens_), head);
  }

  template <class Element>
  void store_as(const float* key, const float* value, const Place& place) const {
    auto *keys = reinterpret_cast<Element*>(place.head),
         *spare = reinterpret_cast<Element*>(place.spare);
    auto* scales = reinterpret_cast<float*>(keys + (value ? 2 : 1) * tokens_ * size_);
    const int slot = place.slot, size = size_, lanes = lanes_;
    convert(key, spare, scales, slot);
    Element* column = keys + slot / lanes * lanes * size + slot % lanes;
    for (int d = 0; d < size; ++d) column[d * lanes] = spare[d];
    if (value) convert(value, keys + (tokens_ + slot) * size, scales, tokens_ + slot);
  }

  void convert(const float* head, float* to, float*, int) const { std::copy_n(head, size_, to); }
  void convert(const float* head, uint16_t* to, float*, int) const {
    kernels_.narrow(head, size_, to);
  }
  void convert(const float* head, uint8_t* to, float*, int index) const {
    kernels_.narrow_to_f8(head, 1 / (index < tokens_ ? cache_.key_scale : cache_.value_scale),
                          size_, to);
  }
  void convert(const float* head, int8_t* to, float* scales, int index) const {
    scales[index] = kernels_.quantize_head(head, size_, to);
  }

  void store_words(const float* key, const float* value, const Place& place) const {
    const int slot = place.slot, size = size_, lanes = lanes_;
    auto *keys = reinterpret_cast<int16_t*>(place.head),
         *words = reinterpret_cast<int16_t*>(place.spare);
    auto* scales = reinterpret_cast<float*>(keys + 2 * tokens_ * size);
    scales[slot] = kernels_.quantize_words(key, size, size, words);
    int16_t* column = keys + slot / lanes * lanes * size + slot % lanes * 2;
    for (int d = 0; d < size; d += 2) std::copy_n(words + d, 2, column + d * lanes);
    scales[tokens_ + slot] = kernels_.quantize_value(value, size, words);
    int16_t* pairs = keys + (tokens_ + slot / 2 * 2) * size + slot % 2;
    for (int d = 0; d < size; ++d) pairs[2 * d] = words[d];
  }

  const Kernels& kernels_;
  const Pass& pass_;
  const Buffer& scratch_;
  const CacheLayer cache_;
  const int size_, tokens_, lanes_;
};

}  // namespace tierline
