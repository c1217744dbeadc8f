#include "executor.h"

#include <algorithm>

#include "checks.h"
#include "ops/linear.h"
#include "packing.h"
#include "require.h"

namespace tierline {
namespace {

Program checked(Program program, const KvCache& cache, const Limits& limits) {
  check_program(program, cache);
  require(limits.threads > 0 && limits.head_rows > 0 && limits.pass_rows >= limits.head_rows &&
              limits.expert_rows > 0,
          "the executor's limits are invalid");
  return program;
}

int widest_input(const Program& program) {
  int widest = 0;
  for (const auto* operations : {&program.body, &program.head}) {
    for (const Operation& op : *operations) {
      if (const auto* linear = std::get_if<Linear>(&op))
        widest = std::max(widest, linear->weight.inputs);
    }
  }
  return widest;
}

}  // namespace

Executor::Executor(const Kernels& kernels, Program program, KvCache cache, Limits limits,
                   Transport* transport)
    : kernels_(kernels),
      program_(checked(std::move(program), cache, limits)),
      cache_(cache),
      limits_(limits),
      pool_(limits.threads),
      exchanger_(transport, pool_),
      rope_(kernels, program_, cache_, limits.pass_rows),
      attention_(kernels, program_, cache_, limits.threads),
      experts_(kernels, program_, exchanger_, limits.pass_rows, limits.expert_rows),
      quantized_(kernels, limits.pass_rows, widest_input(program_)),
      profile_(pool_, program_.body.size() + program_.head.size() + 1) {
  for (int width : program_.buffer_widths) buffers_.emplace_back(limits.pass_rows, width);
  for (int thread = 0; thread < limits.threads; ++thread) {
    samplers_.emplace_back(kernels, program_.buffer_widths[program_.logits]);
  }
}

std::vector<Outcome> Executor::run(const Step& step) {
  const std::scoped_lock lock(running_);
  check_step(step, cache_, buffers_[program_.logits].width());
  std::vector<Outcome> outcomes(step.draws.size());
  first_adjustments_.assign(1, 0);
  for (size_t draw = 0; draw < step.draws.size(); ++draw) {
    outcomes[draw].scores.reserve(step.draws[draw].logprobs + 1);
    first_adjustments_.push_back(first_adjustments_.back() + step.draws[draw].adjustment_count);
  }

  const int rows = static_cast<int>(step.tokens.size());
  auto span = step.spans.begin();
  int offset = 0;  // within the span
  size_t draw = 0;
  // Passes are of even size, since a short last one would stream all weights for little work.
  for (int first = 0, passes = ceil_div(rows, limits_.pass_rows); passes > 0; --passes) {
    const int end = first + ceil_div(rows - first, passes);
    pass_.tokens = step.tokens.subspan(first, end - first);
    pass_.rows.clear();
    for (int row = first; row < end; ++row, ++offset) {
      if (offset == span->token_count) {
        ++span;
        offset = 0;
      }
      pass_.rows.push_back({span->position + offset, &step.blocks[span->first_block], offset > 0});
    }
    const auto in_pass = [&](size_t i) { return i < step.draws.size() && step.draws[i].row < end; };
    run_body(in_pass(draw));
    while (in_pass(draw)) {
      int count = 1;
      while (count < limits_.head_rows && in_pass(draw + count)) ++count;
      run_head(step, first, draw, std::span(outcomes).subspan(draw, count));
      draw += count;
    }
    exchanger_.rethrow();
    if (pool_.cancelled()) throw Cancelled();
    first = end;
  }
  return outcomes;
}

std::vector<Cost> Executor::take_profile() {
  const std::scoped_lock lock(running_);
  return profile_.take();
}

void Executor::run_body(bool has_draws) {
  std::span body(program_.body);
  // What follows the model's last keys and values only leads to logits.
  while (!has_draws && !program_.head.empty() && !body.empty() &&
         !std::holds_alternative<RopeStore>(body.back())) {
    body = body.first(body.size() - 1);
  }
  attention_.prepare(pass_);
  pool_.run([&](Worker& worker) {
    profile_.measure(worker, 0, [&] { rope_.prepare(worker, pass_); });
    walk(worker, body, 0, pass_.size());
  });
}

void Executor::run_head(const Step& step, int first_row, size_t first_draw,
                        std::span<Outcome> outcomes) {
  const int count = static_cast<int>(outcomes.size());
  selected_rows_.clear();
  for (const Draw& draw : step.draws.subspan(first_draw, count)) {
    selected_rows_.push_back(draw.row - first_row);
  }
  pool_.run([&](Worker& worker) {
    walk(worker, program_.head, program_.body.size(), count);
    const Range drawn = program_.shard.cut(program_.shard.draws, count);
    profile_.measure(worker, program_.body.size() + program_.head.size(), [&] {
      worker.share_in_order(drawn.size(), [&](int item) {
        const int row = drawn.begin + item;
        draw_row(worker, step, first_draw + row, row, outcomes[row]);
      });
    });
  });
}

void Executor::draw_row(Worker& worker, const Step& step, size_t index, int row, Outcome& outcome) {
  const Buffer& logits = buffers_[program_.logits];
  const Draw& draw = step.draws[index];
  outcome.drawn = true;
  if (!step.logits.empty()) {
    std::copy_n(logits.row(row), logits.width(), &step.logits[index * logits.width()]);
  }
  samplers_[worker.index()].draw(
      logits.row(row), draw,
      step.adjustments.subspan(first_adjustments_[index], draw.adjustment_count),
      draw.mask < 0 ? nullptr : &step.masks[draw.mask * mask_bytes(logits.width())],
      pass_.rows[selected_rows_[row]].position, outcome);
}

void Executor::walk(Worker& worker, std::span<const Operation> operations, size_t first_entry,
                    int rows) {
  for (size_t index = 0; index < operations.size(); ++index) {
    const auto run = [&](const auto& op) {
      profile_.measure(worker, first_entry + index, [&] { return apply(worker, op, rows); });
    };
    std::visit(run, operations[index]);
  }
}

template <class Visit>
void Executor::share_own_rows(Worker& worker, int rows, Visit visit) const {
  const Range range = own(rows);
  worker.share_rows(range.size(), [&](int row) { visit(range.begin + row); });
}

void Executor::apply(Worker& worker, const Embed& op, int rows) {
  const Buffer& output = buffers_[op.output];
  share_own_rows(worker, rows, [&](int row) {
    const int index = pass_.tokens[row] - op.first_token;
    if (index >= 0 && index < op.table.outputs)
      unpack_row(kernels_, op.table, index, op.scale, output.row(row));
  });
  exchanger_.run(worker, op.routes, output, output, [&](Range tokens, std::vector<int>& found) {
    for (int row = own(rows).begin; row < own(rows).end; ++row) {
      if (tokens.contains(pass_.tokens[row])) found.push_back(row);
    }
  });
}

void Executor::apply(Worker& worker, const Norm& op, int rows) {
  const Buffer &input = buffers_[op.input], &output = buffers_[op.output];
  share_own_rows(worker, rows, [&](int row) {
    kernels_.rms_norm(input.row(row), op.weight.data(), op.epsilon, input.width(), output.row(row));
  });
}

Work Executor::apply(Worker& worker, const Linear& op, int rows) {
  const Rows input = quantized_.prepare(worker, op.weight, buffers_[op.input].rows(), own(rows));
  share_linear(
      worker, kernels_,
      {op.weight, op.bias.empty() ? nullptr : op.bias.data(), op.epilogue, op.scale, input, nullptr,
       buffers_[op.output].rows(op.first_column), own(rows).begin, own(rows).size(), 0, 0});
  return Work::of_product(op.weight, own(rows).size());
}

void Executor::apply(Worker& worker, const RopeStore& op, int) {
  rope_.run(worker, pass_, op, buffers_[op.input]);
}

Work Executor::apply(Worker& worker, const Attention& op, int) {
  attention_.run(worker, op, buffers_[op.input], buffers_[op.output]);
  return attention_.work();
}

void Executor::apply(Worker& worker, const Route& op, int rows) {
  experts_.route(worker, op, buffers_[op.input], rows);
}

Work Executor::apply(Worker& worker, const Experts& op, int rows) {
  return experts_.run(worker, op, buffers_[op.input], buffers_[op.output], rows, own(rows));
}

void Executor::apply(Worker& worker, const Exchange& op, int rows) {
  exchanger_.run(worker, op.routes, buffers_[op.input], buffers_[op.output],
                 [&](Range parts, std::vector<int>& found) {
                   const Range range = program_.shard.cut(parts, rows);
                   for (int row = range.begin; row < range.end; ++row) found.push_back(row);
                 });
}

void Executor::apply(Worker& worker, const SelectRows& op, int rows) {
  const Buffer &input = buffers_[op.input], &output = buffers_[op.output];
  share_own_rows(worker, rows, [&](int row) {
    std::copy_n(input.row(selected_rows_[row]), input.width(), output.row(row));
  });
}

}  // namespace tierline
