#include "settings.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>
#include <utility>

#include "errors.hpp"

namespace anyattn::python {
namespace {

namespace nb = nanobind;

template <class Number>
std::optional<Number> read_number(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr()) &&
      nb::getattr(value, "requires_grad", nb::none()).is(Py_True)) {
    raise_value_error(name, " requires a gradient, but gets none; give a plain number, or learn a factor on q");
  }
  Number number{};
  if (!nb::try_cast(value, number)) {
    raise_type_error(name, " is ", nb::repr(value).c_str(), ", but must be ",
                     std::is_integral_v<Number> ? "a 64-bit integer" : "a number");
  }
  return number;
}

std::optional<int32_t> read_int32(const char* name, nb::handle value) {
  const std::optional<int64_t> wide = read_number<int64_t>(name, value);
  if (!wide) return std::nullopt;
  if (!std::in_range<int32_t>(*wide)) raise_value_error(name, " is ", std::to_string(*wide), ", which exceeds 32 bits");
  return static_cast<int32_t>(*wide);
}

// Every bound beyond 32 bits means the same, and callers write "no limit" as sys.maxsize.
std::optional<int32_t> read_bound(const char* name, nb::handle value) {
  constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
  return read_number<int64_t>(name, value).value_or(0) > kLargest ? kLargest : read_int32(name, value);
}

bool read_flag(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

}  // namespace

Layout read_layout(nb::handle layout) {
  std::string_view name;
  if (!nb::try_cast(layout, name) || (name != "bhsd" && name != "bshd")) {
    raise_value_error("layout is ", nb::repr(layout).c_str(), ", but must be 'bhsd' or 'bshd'");
  }
  return name == "bhsd" ? Layout::bhsd : Layout::bshd;
}

Settings read_settings(const nb::tuple& options, nb::handle tuning) {
  size_t field = 0;
  const auto next = [&]() -> nb::handle { return options[field++]; };
  Settings settings;
  Options& read = settings.options;
  read.layout = read_layout(next());
  read.causal = read_flag(next());
  read.window.left = read_bound("window left", next());
  read.window.right = read_bound("window right", next());
  read.q_offset = read_int32("q_offset", next());
  read.scale = read_number<double>("scale", next());
  read.softcap = read_number<double>("softcap", next()).value_or(0);
  read.dropout = read_number<double>("dropout", next()).value_or(0);
  read.seed = static_cast<uint64_t>(read_number<int64_t>("seed", next()).value_or(0));
  read.deterministic = read_flag(next());
  read.batch_invariant = read_flag(next());
  read.max_seqlen_q = read_bound("max_seqlen_q", next()).value_or(0);
  read.max_seqlen_k = read_bound("max_seqlen_k", next()).value_or(0);
  if (const nb::handle device = next(); !device.is_none()) settings.device = nb::cast<std::string>(device);
  if (!tuning.is_none()) {
    read.kernel = nb::cast<std::string>(tuning.attr("kernel"));
    read.block_q = nb::cast<int32_t>(tuning.attr("block_q"));
    read.block_kv = nb::cast<int32_t>(tuning.attr("block_kv"));
    settings.always_stage = read_flag(tuning.attr("always_stage"));
  }
  return settings;
}

}  // namespace anyattn::python
