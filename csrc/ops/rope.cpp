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
    for (float* query = queries; query < keys; query += size) {
      rotate(query, op.query_norm, op.epsilon, row);
    }
    const int position = pass.rows[row].position;
    const int block = pass.rows[row].blocks[position / cache_.block_tokens];
    const int slot = position % cache_.block_tokens;
    for (int head = 0; head < cache_.kv_heads; ++head) {
      float* key = keys + head * size;
      rotate(key, op.key_norm, op.epsilon, row);
      std::byte* cached = cache_.head(block, op.layer, head);
      if (cache_.dtype == Dtype::kFloat16) {
        store(key, values + head * size, reinterpret_cast<uint16_t*>(cached), slot);
      } else {
        store(key, values + head * size, reinterpret_cast<float*>(cached), slot);
      }
    }
  });
}

void Rope::rotate(float* head, std::span<const float> norm, float epsilon, int row) const {
  if (!norm.empty()) kernels_.rms_norm(head, norm.data(), epsilon, cache_.head_dim, head);
  const int half = cache_.head_dim / 2;
  const float* __restrict cosines = turns_.row(row);
  const float* __restrict sines = cosines + half;
  float* __restrict first = head;
  float* __restrict second = head + half;
  for (int i = 0; i < half; ++i) {
    const float x = first[i], y = second[i];
    first[i] = x * cosines[i] - y * sines[i];
    second[i] = y * cosines[i] + x * sines[i];
  }
}

template <class Element>
void Rope::store(const float* key, const float* value, Element* cached, int slot) const {
  constexpr int kRun = 128;
  const int size = cache_.head_dim, lanes = std::min(kLanes, cache_.block_tokens);
  Element* column = cached + slot / lanes * lanes * size + slot % lanes;
  for (int first = 0; first < size; first += kRun) {
    Element converted[kRun];
    const int count = std::min(kRun, size - first);
    convert(key + first, count, converted);
    for (int d = 0; d < count; ++d) column[(first + d) * lanes] = converted[d];
  }
  convert(value, size, cached + (cache_.block_tokens + slot) * size);
}

}  // namespace tierline
