#include "settings.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>
#include <utility>

#include "errors.hpp"
#include "names.hpp"

namespace anyattn::python {
namespace {

namespace nb = nanobind;

template <class Number>
Number read_number(const char* name, nb::handle value) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr()) &&
      nb::getattr(value, "requires_grad", nb::none()).is(Py_True)) {
    raise_value_error("{} requires a gradient, but gets none; give a plain number, or learn a factor on q", name);
  }
  Number number{};
  if (!nb::try_cast(value, number)) {
    raise_type_error("{} is {}, but must be {}", name, nb::repr(value).c_str(),
                     std::is_integral_v<Number> ? "a 64-bit integer" : "a number");
  }
  return number;
}

int32_t read_int32(const char* name, nb::handle value) {
  const auto wide = read_number<int64_t>(name, value);
  if (!std::in_range<int32_t>(wide)) raise_value_error("{} is {}, which exceeds 32 bits", name, wide);
  return static_cast<int32_t>(wide);
}

// Every bound beyond 32 bits means the same, and callers write "no limit" as sys.maxsize.
int32_t read_bound(const char* name, nb::handle value) {
  constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
  return read_number<int64_t>(name, value) > kLargest ? kLargest : read_int32(name, value);
}

// Python gives the seed's 64 bits as an i64, which is all that PyTorch's operators carry.
uint64_t read_seed(const char* name, nb::handle value) {
  return static_cast<uint64_t>(read_number<int64_t>(name, value));
}

bool read_flag(const char* /*name*/, nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

std::string read_text(const char* name, nb::handle value) {
  std::string text;
  if (!nb::try_cast(value, text)) raise_type_error("{} is {}, but must be a string", name, nb::repr(value).c_str());
  return text;
}

// The C ABI would take 0 for the default, which is 1.
double read_scale(const char* name, nb::handle value) {
  const auto scale = read_number<double>(name, value);
  if (scale == 0) raise_value_error("{} is 0, but must be a positive, finite f32", name);
  return scale;
}

Format read_format(const char* name, nb::handle value) {
  std::string_view text;
  if (!nb::try_cast(value, text) || (text != "q8_0" && text != "q4_0")) {
    raise_value_error("{} is {}, but must be 'q8_0', 'q4_0' or None", name, nb::repr(value).c_str());
  }
  return text == "q8_0" ? Format::q8_0 : Format::q4_0;
}

// Sets `field` to what `reader` makes of `value`, unless that is None. An error calls the value `name`.
template <class Field, class Reader>
void assign(Field& field, Reader reader, const char* name, const nb::object& value) {
  if (!value.is_none()) field = reader(name, value);
}

// Options and Quantisation have these fields in common, in C++ as in Python.
template <class Target>
void read_cache_options(nb::handle source, Target& target) {
  assign(target.k_scale, read_scale, "k_scale", ANYATTN_GET(source, k_scale));
  assign(target.v_scale, read_scale, "v_scale", ANYATTN_GET(source, v_scale));
  assign(target.k_format, read_format, "k_format", ANYATTN_GET(source, k_format));
  assign(target.v_format, read_format, "v_format", ANYATTN_GET(source, v_format));
}

}  // namespace

Layout read_layout(nb::handle layout) {
  std::string_view name;
  if (!nb::try_cast(layout, name) || (name != "bhsd" && name != "bshd")) {
    raise_value_error("layout is {}, but must be 'bhsd' or 'bshd'", nb::repr(layout).c_str());
  }
  return name == "bhsd" ? Layout::bhsd : Layout::bshd;
}

Quantisation read_quantisation(nb::handle source) {
  Quantisation quantisation;
  read_cache_options(source, quantisation);
  return quantisation;
}

// Reads an attribute of `source` into the field of the same name in anyattn::Options.
#define ANYATTN_READ(source, name, reader) assign(settings.options.name, reader, #name, ANYATTN_GET(source, name))

Settings read_settings(nb::handle options, nb::handle tuning) {
  Settings settings;
  settings.options.layout = read_layout(ANYATTN_GET(options, layout));
  assign(settings.options.window.left, read_bound, "window left", ANYATTN_GET(options, window_left));
  assign(settings.options.window.right, read_bound, "window right", ANYATTN_GET(options, window_right));
  assign(settings.options.seed, read_seed, "seed", ANYATTN_GET(options, seed_value));
  assign(settings.device, read_text, "device", ANYATTN_GET(options, device));
  ANYATTN_READ(options, causal, read_flag);
  ANYATTN_READ(options, q_offset, read_int32);
  ANYATTN_READ(options, scale, read_number<double>);
  ANYATTN_READ(options, softcap, read_number<double>);
  ANYATTN_READ(options, dropout, read_number<double>);
  ANYATTN_READ(options, deterministic, read_flag);
  ANYATTN_READ(options, batch_invariant, read_flag);
  ANYATTN_READ(options, max_seqlen_q, read_bound);
  ANYATTN_READ(options, max_seqlen_k, read_bound);
  ANYATTN_READ(options, q_scale, read_scale);
  read_cache_options(options, settings.options);
  if (!tuning.is_none()) {
    ANYATTN_READ(tuning, kernel, read_text);
    ANYATTN_READ(tuning, block_q, read_int32);
    ANYATTN_READ(tuning, block_kv, read_int32);
    settings.always_stage = nb::cast<bool>(tuning.attr("always_stage"));
  }
  return settings;
}

#undef ANYATTN_READ

}  // namespace anyattn::python
