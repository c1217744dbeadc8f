// The Python module. Arrays are borrowed: the caller keeps weights and cache alive for as long as
// the executor that uses them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "coded_packing.h"
#include "executor.h"
#include "mpi_transport.h"
#include "packing.h"
#include "require.h"
#include "targets.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tierline {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const uint8_t>;

template <class T>
std::span<T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
std::span<T> view(const std::optional<Array<T>>& array) {
  return array ? view(*array) : std::span<T>();
}

template <class Record>
std::span<const Record> records(const Bytes& bytes) {
  require(bytes.size() % sizeof(Record) == 0 &&
              reinterpret_cast<uintptr_t>(bytes.data()) % alignof(Record) == 0,
          "an array of records has the wrong size or alignment");
  return {reinterpret_cast<const Record*>(bytes.data()), bytes.size() / sizeof(Record)};
}

const Kernels& target_named(std::string_view name) {
  for (const Kernels* kernels : supported_targets()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor has no such kernel target");
}

// A coding, with what it was laid out for.
struct CodedLayout {
  Coding coding;
  Dtype dtype;
  int inputs;

  Matrix matrix(const std::byte* data, int outputs) const {
    return {data, dtype, outputs, inputs, &coding};
  }
};

Matrix checked(const Matrix& matrix, size_t bytes) {
  require(matrix.outputs >= 0 && matrix.inputs > 0 && bytes == matrix_bytes(matrix),
          "a matrix does not match its memory");
  return matrix;
}

void bind_codes(nb::module_& module) {
  nb::class_<CodedLayout>(module, "CodedLayout")
      .def(
          "__init__",
          [](CodedLayout* self, Dtype dtype, int inputs, int bits, std::vector<int> table,
             std::vector<std::pair<Dtype, int>> planes, std::optional<Array<const int32_t>> order,
             bool has_short_groups) {
            require((table.empty() || table.size() == 16) && planes.size() == kPlaneRoles &&
                        (!order || order->size() == size_t(inputs)),
                    "a coding has the wrong size");
            Coding coding{};
            coding.bits = bits;
            coding.has_table = !table.empty();
            coding.order = view(order).data();
            coding.has_short_groups = has_short_groups;
            std::ranges::transform(table, coding.table, [](int level) { return level + 128; });
            std::ranges::transform(planes, coding.planes,
                                   [](auto plane) { return Plane{plane.first, plane.second}; });
            lay_out(coding, dtype, inputs);
            new (self) CodedLayout{coding, dtype, inputs};
          },
          "dtype"_a, "inputs"_a, "bits"_a, "table"_a, "planes"_a, "order"_a.noconvert().none(),
          "has_short_groups"_a, nb::keep_alive<1, 7>())
      .def("matrix_bytes", [](const CodedLayout& self,
                              int outputs) { return matrix_bytes(self.matrix(nullptr, outputs)); })
      .def(
          "matrix",
          [](const CodedLayout& self, Bytes data, int outputs) {
            return checked(self.matrix(records<std::byte>(data).data(), outputs), data.size());
          },
          "data"_a.noconvert(), "outputs"_a)
      .def(
          "pack_rows",
          [](const CodedLayout& self, Bytes source, Array<uint8_t> matrix, int first_output,
             int part_count, int part) {
            const size_t row_bytes = coded_row_bytes(self.coding, self.inputs);
            require(source.size() % row_bytes == 0, "the source is not whole rows");
            const int rows = static_cast<int>(source.size() / row_bytes);
            const nb::gil_scoped_release released;
            return pack_codes(
                self.coding, {records<std::byte>(source).data(), self.dtype, rows, self.inputs},
                {std::as_writable_bytes(view(matrix)), self.dtype, first_output, part_count, part});
          },
          "source"_a, "matrix"_a.noconvert(), "first_output"_a, "part_count"_a, "part"_a);
}

void bind_weights(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .value("int16", Dtype::kInt16)
      .value("int8", Dtype::kInt8)
      .value("int4", Dtype::kInt4)
      .value("fp8", Dtype::kFloat8)
      .value("power", Dtype::kPower)
      .value("coded", Dtype::kCoded);
  module.def("matrix_bytes", [](Dtype dtype, int outputs, int inputs) {
    return matrix_bytes({nullptr, dtype, outputs, inputs});
  });
  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Bytes data, Dtype dtype, int outputs, int inputs) {
            require(dtype <= Dtype::kInt16, "such a matrix needs a coding");
            new (self) Matrix(
                checked({records<std::byte>(data).data(), dtype, outputs, inputs}, data.size()));
          },
          "data"_a.noconvert(), "dtype"_a, "outputs"_a, "inputs"_a);
  module.def(
      "pack_rows",
      [](std::string_view target, Bytes source, Dtype source_dtype, int inputs,
         Array<uint8_t> matrix, Dtype dtype, int first_output, int part_count, int part) {
        const size_t row_bytes = element_bytes(source_dtype) * inputs;
        require(inputs > 0 && source.size() % row_bytes == 0, "the source is not whole rows");
        const int rows = static_cast<int>(source.size() / row_bytes);
        const nb::gil_scoped_release released;
        return pack_rows(
            target_named(target), {records<std::byte>(source).data(), source_dtype, rows, inputs},
            {std::as_writable_bytes(view(matrix)), dtype, first_output, part_count, part});
      },
      "target"_a, "source"_a, "source_dtype"_a, "inputs"_a, "matrix"_a.noconvert(), "dtype"_a,
      "first_output"_a, "part_count"_a, "part"_a);
}

// From what backends/native/binding.py makes of a Program.
Value value_of(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<Matrix>(object)) return nb::cast<Matrix>(object);
  if (nb::isinstance<nb::str>(object)) return nb::borrow<nb::str>(object).c_str();
  if (nb::isinstance<nb::list>(object)) {
    std::vector<Value> items;
    for (nb::handle item : object) items.push_back(value_of(item));
    return Value::list(std::move(items));
  }
  if (nb::isinstance<nb::dict>(object)) {
    std::vector<std::pair<std::string, Value>> fields;
    for (auto [name, item] : nb::borrow<nb::dict>(object)) {
      fields.emplace_back(nb::str(name).c_str(), value_of(item));
    }
    return Value::record(std::move(fields));
  }
  return static_cast<double>(nb::float_(object));
}

void bind_transport(nb::module_& module) {
  nb::class_<Transport>(module, "Transport");
  module.def("mpi_transport", [](uintptr_t isend, uintptr_t irecv, uintptr_t test,
                                 uintptr_t communicator, uintptr_t byte_type, int handle_bytes) {
    return make_mpi_transport({isend, irecv, test, communicator, byte_type, handle_bytes});
  });
}

nb::list run_step(Executor& executor, Array<const int32_t> tokens, Bytes spans, Bytes tables,
                  Array<const int32_t> blocks, Bytes draws, Bytes adjustments, Bytes masks,
                  std::optional<Array<float>> logits) {
  const Step step{view(tokens), records<Span>(spans),   records<Table>(tables),
                  view(blocks), records<Draw>(draws),   records<Adjustment>(adjustments),
                  view(logits), records<uint8_t>(masks)};
  std::vector<Outcome> outcomes;
  {
    const nb::gil_scoped_release released;
    outcomes = executor.run(step);
  }
  nb::list results;
  for (const Outcome& outcome : outcomes) {
    if (!outcome.drawn) {
      results.append(nb::none());
      continue;
    }
    nb::list scores;
    for (const auto& [token, logprob, rank] : outcome.scores) {
      scores.append(nb::make_tuple(token, logprob, rank));
    }
    results.append(nb::make_tuple(outcome.token, scores));
  }
  return results;
}

nb::list take_profile(Executor& executor) {
  nb::list costs;
  for (const auto& [seconds, waiting_seconds, work] : executor.take_profile()) {
    costs.append(nb::make_tuple(seconds, waiting_seconds, work.bytes, work.operations));
  }
  return costs;
}

void bind_executor(nb::module_& module) {
  nb::exception<Cancelled>(module, "Cancelled");
  nb::class_<KvCache>(module, "KvCache")
      .def(
          "__init__",
          [](KvCache* self, Array<uint8_t> memory, Dtype dtype, int block_count, int block_tokens,
             size_t block_bytes, bool in_words, std::vector<int> windows, int state_blocks) {
            new (self) KvCache{std::as_writable_bytes(view(memory)),
                               dtype,
                               block_count,
                               block_tokens,
                               block_bytes,
                               in_words,
                               std::move(windows),
                               state_blocks};
          },
          "memory"_a.noconvert(), "dtype"_a, "block_count"_a, "block_tokens"_a, "block_bytes"_a,
          "in_words"_a, "windows"_a, "state_blocks"_a);
  nb::class_<Limits>(module, "Limits")
      .def(nb::init<int, int, int, int>(), "threads"_a, "pass_rows"_a, "head_rows"_a,
           "expert_rows"_a);
  nb::class_<Executor>(module, "Executor")
      .def(
          "__init__",
          [](Executor* self, std::string_view target, nb::dict program, KvCache cache,
             Limits limits, Transport* transport) {
            new (self) Executor(target_named(target), value_of(program), cache, limits, transport);
          },
          "target"_a, "program"_a, "cache"_a, "limits"_a, "transport"_a.none(),
          nb::keep_alive<1, 6>())
      .def("run", run_step, "tokens"_a, "spans"_a, "tables"_a, "blocks"_a, "draws"_a,
           "adjustments"_a, "masks"_a, "logits"_a.noconvert() = nb::none())
      .def("take_profile", take_profile)
      .def("cancel", &Executor::cancel);
}

}  // namespace
}  // namespace tierline

NB_MODULE(_kernels, module) {
  using namespace tierline;
  // A script may exit with an engine still referenced, which is no fault of its own.
  nb::set_leak_warnings(false);
  module.attr("LANES") = kLanes;
  module.def("supported_targets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : supported_targets()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("matches_scalar",
             [](std::string_view target) { return matches_scalar(target_named(target)); });
  bind_weights(module);
  bind_codes(module);
  bind_transport(module);
  bind_executor(module);
}
