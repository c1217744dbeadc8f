#include "executor.h"

#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>

#include "half.h"
#include "packing.h"
#include "targets.h"
#include "tests/harness.h"

namespace tierline::tests {
namespace {

// No size is a multiple of the vector width, and the context crosses a piece's end.
constexpr int kVocab = 37, kHidden = 20, kInner = 27, kHeadDim = 10, kQueryHeads = 4, kKvHeads = 2;
constexpr int kLayers = 2, kExperts = 3, kTokens = kPieceTokens + 23;

// A dense layer and then one with experts.
class TinyModel {
 public:
  TinyModel(const Kernels& kernels, Dtype dtype) : kernels_(kernels), dtype_(dtype) {
    enum { kResidual, kNormed, kHeads, kAttended, kGated, kRouter, kLogits };
    constexpr int kAll = (kQueryHeads + 2 * kKvHeads) * kHeadDim, kQueries = kQueryHeads * kHeadDim;
    constexpr int kGateUp = 2 * round_up(kInner, kLanes);
    program = {{kHidden, kHidden, kAll, kQueries, kInner, kExperts, kVocab},
               {},
               {},
               kLogits,
               kQueryHeads,
               2,
               {1, 0.3f, 0.1f, 0.01f, 0.001f},
               1.1f};
    auto& body = program.body;
    body.push_back(Embed{kResidual, matrix(kVocab, kHidden), 2});
    for (int layer = 0; layer < kLayers; ++layer) {
      body.push_back(Norm{kResidual, kNormed, floats(kHidden), 1e-5f});
      body.push_back(
          Linear{kNormed, kHeads, matrix(kAll, kHidden), floats(kAll), Epilogue::kStore, 1});
      body.push_back(RopeStore{kHeads, layer, floats(kHeadDim), floats(kHeadDim), 1e-5f});
      body.push_back(Attention{kHeads, kAttended, layer, 1.5f});
      body.push_back(
          Linear{kAttended, kResidual, matrix(kHidden, kQueries), {}, Epilogue::kResidual, 0.5f});
      body.push_back(Norm{kResidual, kNormed, floats(kHidden), 1e-5f});
      if (layer == 0) {
        body.push_back(Linear{kNormed, kGated, matrix(kGateUp, kHidden), {}, Epilogue::kGate, 1});
        body.push_back(
            Linear{kGated, kResidual, matrix(kHidden, kInner), {}, Epilogue::kResidual, 1});
        continue;
      }
      Experts experts{kNormed, kResidual, {}, {}, 0.5f, {0, 0, 0, {0, kHidden}, {}, {}}};
      for (int expert = 0; expert < kExperts; ++expert) {
        experts.gate_up.push_back(matrix(kGateUp, kHidden));
        experts.down.push_back(matrix(kHidden, kInner));
      }
      body.push_back(Linear{kNormed, kRouter, matrix(kExperts, kHidden), {}, Epilogue::kStore, 1});
      body.push_back(Route{kRouter, true});
      body.push_back(experts);
    }
    program.head.push_back(SelectRows{kResidual, kNormed});
    program.head.push_back(
        Linear{kNormed, kLogits, matrix(kVocab, kHidden), {}, Epilogue::kStore, 1});
  }

  Program program;

 private:
  std::span<const float> floats(int count) {
    return floats_.emplace_back(random_floats(random_, count));
  }

  Matrix matrix(int outputs, int inputs) {
    Matrix result{nullptr, dtype_, outputs, inputs};
    std::vector<float> source = random_floats(random_, outputs * inputs, 0.5f);
    std::vector<std::byte>& packed = matrices_.emplace_back(matrix_bytes(result));
    pack_rows(kernels_,
              {reinterpret_cast<std::byte*>(source.data()), Dtype::kFloat32, outputs, inputs},
              {packed, result.dtype, 0, 1, 0});
    result.data = packed.data();
    return result;
  }

  const Kernels& kernels_;
  const Dtype dtype_;
  std::mt19937 random_{3};
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<std::byte>> matrices_;
};

// An executor whose cache starts out full of NaN, with its blocks in reverse order.
struct Rig {
  Rig(const Kernels& kernels, int block_tokens, Limits limits, Dtype dtype = Dtype::kFloat16,
      Dtype weights = Dtype::kBfloat16)
      : model(kernels, weights),
        blocks(ceil_div(kTokens, block_tokens)),
        memory(
            blocks.size() *
                    KvCache{{}, dtype, 0, block_tokens, kLayers, kKvHeads, kHeadDim}.block_bytes() +
                kLanes * element_bytes(dtype),
            std::byte{0xff}),
        executor(kernels, model.program,
                 {memory, dtype, static_cast<int>(blocks.size()), block_tokens, kLayers, kKvHeads,
                  kHeadDim},
                 limits) {
    std::iota(blocks.rbegin(), blocks.rend(), 0);
  }

  // Each position's logits, and then each position's sampled token and log-probabilities.
  std::vector<float> run(int chunk) {
    std::vector<float> results(kTokens * kVocab), drawn;
    const Adjustment adjustment{3, 1.5f, -1};
    for (int position = 0; position < kTokens; position += chunk) {
      const Span span{std::min(chunk, kTokens - position), position, 0};
      std::vector<int32_t> tokens;
      std::vector<Draw> draws;
      for (int row = 0; row < span.token_count; ++row) {
        const int at = position + row;
        tokens.push_back(at * at % kVocab);
        draws.push_back({row, -1, 2, 1, at % 3 * 5, 0.9f, at % 2 ? 1 : 0.8f, 0, 7});
      }
      const std::vector adjustments(draws.size(), adjustment);
      const auto logits = std::span(results).subspan(position * kVocab, draws.size() * kVocab);
      for (const Outcome& outcome :
           executor.run({tokens, {&span, 1}, blocks, draws, adjustments, logits})) {
        CHECK(outcome.token >= 0 && outcome.scores.size() == 3);
        drawn.push_back(static_cast<float>(outcome.token));
        for (const ScoredToken& score : outcome.scores) drawn.push_back(score.logprob);
      }
    }
    results.insert(results.end(), drawn.begin(), drawn.end());
    return results;
  }

  TinyModel model;
  std::vector<int32_t> blocks;
  std::vector<std::byte> memory;
  Executor executor;
};

TEST(every_target_gives_the_scalar_bits) {
  uint64_t digest = 0;  // compared between the builds for different processors
  for (const auto& [cache, weights] : {std::pair(Dtype::kFloat16, Dtype::kBfloat16),
                                       {Dtype::kInt8, Dtype::kInt8},
                                       {Dtype::kFloat16, Dtype::kInt4}}) {
    const std::vector<float> expected =
        Rig(*supported_targets().back(), 32, {1, 512, 48, 512}, cache, weights).run(kTokens);
    for (const Kernels* kernels : supported_targets()) {
      CHECK(same_bits(Rig(*kernels, 16, {1, 64, 5, 7}, cache, weights).run(100), expected));
      CHECK(same_bits(Rig(*kernels, 4, {1, 8, 8, 8}, cache, weights).run(1), expected));
    }
    for (float value : expected) digest = digest * 0x100000001b3 + bits_of(value);
  }
  std::printf("digest %016llx\n", static_cast<unsigned long long>(digest));
}

TEST(a_float32_cache_is_exact_too) {
  const auto run = [](const Kernels& kernels, int block_tokens, int chunk) {
    return Rig(kernels, block_tokens, {1, 64, 8, 64}, Dtype::kFloat32).run(chunk);
  };
  const std::vector<float> expected = run(*supported_targets().back(), 32, kTokens);
  for (const Kernels* kernels : supported_targets())
    CHECK(same_bits(run(*kernels, 8, 9), expected));
}

TEST(threads_change_no_bit) {
  const Kernels& kernels = *supported_targets().front();
  const std::vector<float> expected = Rig(kernels, 32, {1, 512, 48, 512}).run(kTokens);
  CHECK(same_bits(Rig(kernels, 512, {2, 512, 48, 512}).run(kTokens), expected));
  CHECK(same_bits(Rig(kernels, 16, {3, 30, 7, 11}).run(47), expected));
  CHECK(same_bits(Rig(kernels, 2, {7, 16, 16, 16}).run(13), expected));
}

TEST(threads_and_a_profile_change_no_quantized_bit) {
  const Kernels& kernels = *supported_targets().front();
  Rig alone(kernels, 32, {1, 512, 48, 512}, Dtype::kInt8, Dtype::kInt4);
  Rig team(kernels, 512, {3, 30, 7, 11}, Dtype::kInt8, Dtype::kInt4);
  team.executor.take_profile();
  CHECK(same_bits(team.run(47), alone.run(kTokens)));
  const std::vector<Cost> costs = team.executor.take_profile();
  const Cost &attention = costs[4], &output = costs[costs.size() - 2];
  CHECK(attention.work.operations == 2 * kQueryHeads * kHeadDim * kTokens * (kTokens + 1));
  CHECK(output.work.operations == 2 * kTokens * kVocab * kHidden);
  CHECK(output.seconds > output.waiting_seconds && output.waiting_seconds > 0);
}

TEST(bad_steps_are_refused_at_the_boundary) {
  Rig rig(*supported_targets().front(), 16, {1, 8, 8, 8});
  const auto refused = [&](int32_t token, Span span, int32_t block, int32_t row) {
    const Draw draw{row, -1, -1, 0, 0, 0, 1, 0, 0};
    return throws<std::invalid_argument>(
        [&] { rig.executor.run({{&token, 1}, {&span, 1}, {&block, 1}, {&draw, 1}, {}, {}}); });
  };
  CHECK(!refused(0, {1, 0, 0}, 0, 0));
  CHECK(refused(kVocab, {1, 0, 0}, 0, 0) && refused(-1, {1, 0, 0}, 0, 0));
  CHECK(refused(0, {2, 0, 0}, 0, 0) && refused(0, {1, 16, 0}, 0, 0) && refused(0, {1, 0, 1}, 0, 0));
  CHECK(refused(0, {1, 0, 0}, 1000, 0) && refused(0, {1, 0, 0}, 0, 1));
}

TEST(threads_stop_when_cancelled) {
  Rig rig(*supported_targets().front(), 16, {3, 8, 8, 8});
  std::thread canceller([&] { rig.executor.cancel(); });
  const bool cancelled = throws<Cancelled>([&] {
    while (true) rig.run(kTokens);
  });
  canceller.join();
  CHECK(cancelled);
}

TEST(threads_take_each_item_once) {
  for (int size : {1, 2, 6}) {
    ThreadPool pool(size);
    for (int count : {0, 1, 5, 100}) {
      std::vector<int> visits(count);
      pool.run([&](Worker& worker) {
        worker.share(count, [&](int item) { ++visits[item]; });
        worker.share_in_order(count, [&](int item) { ++visits[item]; });
        worker.share_looking_ahead(count, [&](int item, int) { ++visits[item]; });
        worker.share_rows(count, [&](int item) { ++visits[item]; });
      });
      CHECK(visits == std::vector(count, 4));
    }
  }
}

}  // namespace
}  // namespace tierline::tests
