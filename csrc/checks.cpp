#include "checks.h"

#include <bit>
#include <cmath>

#include "program.h"
#include "require.h"

namespace tierline {

void check_cache(const KvCache& cache) {
  require(cache.block_count > 0 && cache.block_tokens > 1 &&
              std::has_single_bit<unsigned>(cache.block_tokens),
          "the cache's shape is invalid");
  const size_t size = cache.block_count * cache.block_bytes + kLanes * element_bytes(cache.dtype);
  const bool has_kernel = cache.dtype != Dtype::kBfloat16 && cache.dtype != Dtype::kInt4 &&
                          cache.dtype != Dtype::kPower && cache.dtype != Dtype::kCoded;
  require(has_kernel && cache.memory.size() >= size,
          "the cache's memory is too small, or of the wrong type");
  require(cache.in_words ? is_quantized(cache.dtype) : cache.dtype != Dtype::kInt16,
          "attention cannot multiply the cache's type in this way");
  require(cache.state_blocks == 0 || (cache.state_blocks > 0 && cache.block_bytes % 4 == 0),
          "the blocks cannot hold a recurrent state");
}

void check_step(const Step& step, const KvCache& cache, int vocab_size) {
  for (int32_t token : step.tokens) require(within(token, vocab_size), "a token is out of range");
  for (int32_t block : step.blocks) {
    require(within(block, cache.block_count), "a block is out of range");
  }
  require(step.tables.size() == step.spans.size() * cache.table_count(),
          "each span needs all of its tables");
  const Table* table = step.tables.data();
  const auto check_next_table = [&](int64_t first, int64_t last) {
    require(table->start >= 0 && table->first_block >= 0 && table->first_block <= first &&
                table->start + last - table->first_block < std::ssize(step.blocks),
            "a span has too few blocks");
    ++table;
  };
  int64_t rows = 0;
  for (const Span& span : step.spans) {
    const int64_t last_position = int64_t{span.position} + span.token_count - 1;
    require(span.token_count > 0 && span.position >= 0 && last_position < 1 << 30,
            "a span is empty or out of range");
    for (int window : cache.windows) {
      check_next_table(window_start(span.position, window) / cache.block_tokens,
                       last_position / cache.block_tokens);
    }
    for (int i = 0; cache.state_blocks > 0 && i < 2; ++i)
      check_next_table(0, cache.state_blocks - 1);
    rows += span.token_count;
  }
  require(rows == std::ssize(step.tokens), "the spans do not cover the tokens");

  int64_t adjustments = 0;
  int32_t previous_row = -1;
  for (const Draw& draw : step.draws) {
    require(draw.row > previous_row && draw.row < rows, "draws must be in row order");
    require(within(int64_t{draw.known_token} + 1, vocab_size + 1) &&
                within(int64_t{draw.logprobs} + 1, vocab_size + 2) && draw.adjustment_count >= 0,
            "a draw is out of range");
    require(draw.top_k >= 0 && draw.temperature >= 0 && std::isfinite(draw.temperature) &&
                draw.top_p >= 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
            "a sampling parameter is out of range");
    require(draw.mask < std::ssize(step.masks) / mask_bytes(vocab_size),
            "a draw's mask is missing");
    previous_row = draw.row;
    adjustments += draw.adjustment_count;
  }
  require(adjustments == std::ssize(step.adjustments), "the draws do not cover the adjustments");
  for (const Adjustment& adjustment : step.adjustments) {
    require(within(adjustment.token, vocab_size) && adjustment.penalty > 0 &&
                adjustment.bias < INFINITY,
            "an adjustment is out of range");
  }
  require(step.logits.empty() || step.logits.size() == step.draws.size() * vocab_size,
          "the array for logits has the wrong size");
}

}  // namespace tierline
