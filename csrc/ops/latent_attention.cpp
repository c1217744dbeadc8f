// Attends in the space of the latent, for prompts and generation alike.
#include <algorithm>

#include "operation.h"
#include "ops/kv_writer.h"
#include "ops/paged_attention.h"
#include "ops/rope_angles.h"

namespace tierline {
namespace {

// A matrix of floats for each head, which takes some of that head's columns to others.
class HeadProducts : public SharedPart {
 public:
  struct Columns {
    const Buffer& buffer;
    int first, step;  // of the first head, and to the next
  };

  static std::vector<Matrix> read(const Value& list, int heads) {
    std::vector<Matrix> matrices;
    for (const Value& item : list.items()) matrices.push_back(item.matrix());
    require(std::ssize(matrices) == heads, "each head needs a matrix");
    for (const Matrix& matrix : matrices) {
      require(matrix.inputs == matrices[0].inputs && matrix.outputs == matrices[0].outputs &&
                  !is_quantized(matrix.dtype) && !matrix.coding,
              "the heads' matrices should be floats, and alike");
    }
    return matrices;
  }

  explicit HeadProducts(const Workspace& workspace) : workspace_(workspace) {
    for (int thread = 0; thread < workspace.limits.threads; ++thread) {
      results_.emplace_back(workspace.limits.pass_rows, kColumns);
    }
  }

  bool serves() const { return true; }

  // A product writes whole vectors, which would reach the next head's columns. So it goes by way of
  // scratch.
  Work run(ThreadPool& pool, const std::vector<Matrix>& matrices, int rows, Columns from,
           Columns to) {
    const int groups = ceil_div(matrices[0].outputs, kColumns);
    pool.share(static_cast<int>(matrices.size()) * groups, [&](int item, int thread) {
      const int head = item / groups, first = item % groups * kColumns;
      Matrix part = matrices[head];
      part.data += first / kLanes * panel_bytes(part);
      part.outputs = std::min(kColumns, part.outputs - first);
      const Buffer& result = results_[thread];
      workspace_.kernels.linear({part, nullptr, Epilogue::kStore, 1,
                                 from.buffer.rows(from.first + head * from.step), nullptr,
                                 result.rows(), 0, rows, 0, ceil_div(part.outputs, kLanes),
                                 workspace_.scratch.row(thread)});
      for (int row = 0; row < rows; ++row) {
        std::copy_n(result.row(row), part.outputs,
                    to.buffer.row(row) + to.first + head * to.step + first);
      }
    });
    Work work;
    for (const Matrix& matrix : matrices) work += Work::of_product(matrix, rows);
    return work;
  }

 private:
  static constexpr int kColumns = kTilePanels * kLanes;

  const Workspace& workspace_;
  std::vector<Buffer> results_;  // by thread
};

// A cached key, and a folded query, is its latent part and then its rotary part.
class LatentAttention : public Operation {
 public:
  LatentAttention(const Value& record, Workspace& workspace)
      : kernels_(workspace.kernels),
        queries_(workspace.buffer(record["buffer"])),
        latent_(workspace.buffer(record["latent"])),
        output_(workspace.buffer(record["output"])),
        heads_(Heads::read(record["heads"], queries_.width())),
        key_up_(HeadProducts::read(record["key_up"], heads_.queries)),
        value_up_(HeadProducts::read(record["value_up"], heads_.queries)),
        latent_size_(key_up_[0].outputs),
        first_column_(read_first_column(record, heads_.queries * value_up_[0].outputs)),
        norm_(record["norm"].floats(latent_size_)),
        epsilon_(record["epsilon"].number()),
        interleaved_(record["interleaved"].integer() != 0),
        layer_{workspace.buffer(record["folded"]), workspace.buffer(record["attended"]),
               workspace.cache_layer(record["place"], heads_, true), record["scale"].number(), 0},
        writer_(workspace, layer_.cache),
        scratch_(workspace.scratch),
        angles_(workspace.shared<RopeAngles>(Rope::read(record["rope"]))),
        products_(workspace.shared<HeadProducts>()),
        paged_(workspace.shared<PagedAttention>(heads_, layer_.cache.window)) {
    const int turned = 2 * angles_.pairs(), folded = heads_.queries * heads_.size;
    heads_.expect({{key_up_[0].inputs + turned, false}});
    require(heads_.kv == 1 && heads_.size == latent_size_ + turned &&
                latent_.width() == heads_.size && value_up_[0].inputs == latent_size_ &&
                layer_.input.width() == folded && layer_.output.width() == folded &&
                layer_.scale > 0,
            "it does not match its buffers");
    workspace.will_write_cache();
  }

  Work run(ThreadPool& pool, int rows) override {
    const int size = heads_.size;
    Work work = products_.run(pool, key_up_, rows, {queries_, 0, heads_.segments[0].size},
                              {layer_.input, 0, size});
    pool.share_rows(rows, [this](int row, int thread) { rotate_and_store(row, thread); });
    work += paged_.run(pool, layer_);
    pool.share_rows(layer_.cache.dtype == Dtype::kInt8 ? rows : 0, [&](int row, int) {
      for (int at = 0; at < layer_.output.width(); at += size)
        writer_.mix(layer_.output.row(row) + at);
    });
    work += products_.run(pool, value_up_, rows, {layer_.output, 0, size},
                          {output_, first_column_, value_up_[0].outputs});
    return work;
  }

 private:
  void rotate_and_store(int row, int thread) const {
    const int plain = key_up_[0].inputs, query_size = heads_.segments[0].size;
    writer_.prefetch_keys(row);
    for (int head = 0; head < heads_.queries; ++head) {
      finish(queries_.row(row) + head * query_size + plain,
             layer_.input.row(row) + head * heads_.size, row);
    }
    float *key = latent_.row(row), *spare = scratch_.row(thread);
    kernels_.rms_norm(key, norm_, epsilon_, latent_size_, key);
    std::copy(key + latent_size_, key + heads_.size, spare);
    finish(spare, key, row);
    writer_.store(row, 0, key, nullptr, thread);
  }

  // Gives a query or a key its rotary part.
  void finish(const float* rotary, float* head, int row) const {
    const int pairs = angles_.pairs();
    float* to = head + latent_size_;
    for (int i = 0; i < 2 * pairs; ++i) to[interleaved_ ? i / 2 + i % 2 * pairs : i] = rotary[i];
    kernels_.turn_pairs(to, angles_.turns(row), pairs);
    writer_.mix(head);
  }

  const Kernels& kernels_;
  const Buffer &queries_, &latent_, &output_;
  const Heads heads_;
  const std::vector<Matrix> key_up_, value_up_;
  const int latent_size_, first_column_;
  const float* const norm_;
  const float epsilon_;
  const bool interleaved_;
  const PagedAttention::Layer layer_;
  const KvWriter writer_;
  const Buffer& scratch_;
  const RopeAngles& angles_;
  HeadProducts& products_;
  PagedAttention& paged_;
};
REGISTER_OPERATION(LatentAttention);

}  // namespace
}  // namespace tierline
