#include "ops/rope.h"

#include "portable_math.h"

namespace tierline {

Rope::Rope(const Kernels& kernels, const Program& program, const KvCache& cache, int pass_rows)
    : kernels_(kernels), program_(program), cache_(cache), turns_(pass_rows, cache.head_dim) {}

void Rope::prepare(Worker& worker, const Pass& pass) {
  const int half = cache_.head_dim / 2;
  worker.share_rows(pass.size(), [&](int row) {
    float* turns = turns_.row(row);
    for (int i = 0; i < half; ++i) {
      // The angle is rounded to a float, as it was when the model was trained.
      const float angle =
          static_cast<float>(pass.rows[row].position) * program_.rope_frequencies[i];
      const auto [sine, cosine] = sine_cosine(angle);
      turns[i] = static_cast<float>(cosine * program_.rope_scale);
      turns[half + i] = static_cast<float>(sine * program_.rope_scale);
    }
  });
}

void Rope::run(Worker& worker, const Pass& pass, const RopeStore& op, const Buffer& heads) const {
  const int size = cache_.head_dim;
  worker.share_rows(pass.size(), [&](int row) {
    float* queries = heads.row(row);
    float* keys = queries + program_.query_heads * size;
    const float* values = keys + cache_.kv_heads * size;
    const int position = pass.rows[row].position;
    const int block = pass.rows[row].blocks[position / cache_.block_tokens];
    const int slot = position % cache_.block_tokens;
    if (!pass.rows[row].continues || slot % kLanes == 0) prefetch_keys(block, op.layer, slot);
    for (float* query = queries; query < keys; query += size) {
      rotate(query, op.query_norm, op.epsilon, row);
    }
    for (int head = 0; head < cache_.kv_heads; ++head) {
      float* key = keys + head * size;
      rotate(key, op.key_norm, op.epsilon, row);
      std::byte* cached = cache_.head(block, op.layer, head);
      if (cache_.dtype == Dtype::kInt8) {
        store_quantized(key, values + head * size, reinterpret_cast<int8_t*>(cached), slot);
      } else if (cache_.dtype == Dtype::kFloat16) {
        store(key, values + head * size, reinterpret_cast<uint16_t*>(cached), slot);
      } else {
        store(key, values + head * size, reinterpret_cast<float*>(cached), slot);
      }
    }
  });
}

// A key touches every line of its panel, and stores alone would wait for them one by one.
void Rope::prefetch_keys(int block, int layer, int slot) const {
  const size_t row_bytes = cache_.head_dim * element_bytes(cache_.dtype);
  const int lanes = std::min(kLanes, cache_.block_tokens);
  for (int head = 0; head < cache_.kv_heads; ++head) {
    const std::byte* panel = cache_.head(block, layer, head) + slot / lanes * lanes * row_bytes;
    for (size_t at = 0; at < lanes * row_bytes; at += kLineBytes)
      __builtin_prefetch(panel + at, 1, 2);
  }
}

void Rope::rotate(float* head, std::span<const float> norm, float epsilon, int row) const {
  if (!norm.empty()) kernels_.rms_norm(head, norm.data(), epsilon, cache_.head_dim, head);
  kernels_.turn_pairs(head, turns_.row(row), cache_.head_dim / 2);
  // Keys have outlying dimensions. Mixing them, and the queries' too, leaves the scores as they
  // are.
  if (cache_.dtype == Dtype::kInt8) kernels_.rotate(head, cache_.head_dim);
}

template <class Element>
void Rope::store_key(const Element* key, Element* cached, int slot) const {
  const int size = cache_.head_dim, lanes = std::min(kLanes, cache_.block_tokens);
  Element* column = cached + slot / lanes * lanes * size + slot % lanes;
  for (int d = 0; d < size; ++d) column[d * lanes] = key[d];
}

// Both convert the key in the place that its value takes next.
template <class Element>
void Rope::store(const float* key, const float* value, Element* cached, int slot) const {
  Element* place = cached + (cache_.block_tokens + slot) * cache_.head_dim;
  convert(key, cache_.head_dim, place);
  store_key(place, cached, slot);
  convert(value, cache_.head_dim, place);
}

void Rope::store_quantized(const float* key, const float* value, int8_t* cached, int slot) const {
  const int size = cache_.head_dim, tokens = cache_.block_tokens;
  int8_t* place = cached + (tokens + slot) * size;
  auto* scales = reinterpret_cast<float*>(cached + 2 * tokens * size);
  scales[slot] = kernels_.quantize_head(key, size, place);
  store_key(place, cached, slot);
  scales[tokens + slot] = kernels_.quantize_head(value, size, place);
}

}  // namespace tierline
