#include "tracing.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "../errors.hpp"
#include "../passes.hpp"
#include "../plans.hpp"
#include "../settings.hpp"
#include "handlers.hpp"
#include "problem.hpp"

namespace anyattn::python::xla {
namespace {

// Each buffer has its operand's name, NumPy's name for its dtype, and its shape.
using Buffers = std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>>;

anyattn_dtype dtype_of(std::string_view name, std::string_view dtype) {
  using Named = std::pair<std::string_view, anyattn_dtype>;
  constexpr std::array<Named, 7> kDTypes = {{{"float32", ANYATTN_F32},
                                             {"float16", ANYATTN_F16},
                                             {"bfloat16", ANYATTN_BF16},
                                             {"int32", ANYATTN_I32},
                                             {"bool", ANYATTN_BOOL},
                                             {"float8_e4m3fn", ANYATTN_E4M3},
                                             {"uint8", ANYATTN_U8}}};
  const auto* found = std::ranges::find(kDTypes, dtype, &Named::first);
  if (found == kDTypes.end()) raise_type_error("{} has dtype {}, which anyattn does not take", name, dtype);
  return found->second;
}

void add_all(Problem& problem, const Buffers& buffers) {
  for (const auto& [name, dtype, shape] : buffers) {
    if (name == "seed") {
      problem.add_words(name, shape, nullptr);
    } else {
      problem.add(name, dtype_of(name, dtype), shape, nullptr);
    }
  }
}

nb::bytes pack(nb::handle options, nb::handle tuning) {
  const std::string bytes = packed(read_settings(options, tuning).options);
  return nb::bytes(bytes.data(), bytes.size());
}

void validate(bool backward, const nb::bytes& options, const Buffers& buffers, const nb::dict& on_host) {
  Problem problem(backward, {options.c_str(), options.size()});
  add_all(problem, buffers);
  check_originals(on_host, nb::none(), problem.pass(), problem.options(), problem.operands());
}

uint64_t workspace_bytes(bool backward, const nb::bytes& options, const Buffers& buffers,
                         std::optional<int> cuda_index) {
  Problem problem(backward, {options.c_str(), options.size()});
  add_all(problem, buffers);
  const Place place{cuda_index.value_or(Place::kHost)};
  return plan_for(place, problem.pass(), problem.options(), problem.operands()).workspace_bytes;
}

nb::capsule handler(bool cuda) { return {cuda ? cuda_handler() : cpu_handler()}; }

}  // namespace

void define(nb::module_& module) {
  using nb::arg;
  module.def("xla_handler", &handler, arg("cuda"));
  module.def("xla_pack", &pack, arg("options"), arg("tuning").none());
  module.def("xla_validate", &validate, arg("backward"), arg("options"), arg("buffers"), arg("on_host"));
  module.def("xla_workspace_bytes", &workspace_bytes, arg("backward"), arg("options"), arg("buffers"),
             arg("cuda_index").none());
}

}  // namespace anyattn::python::xla
