// These functions raise Python's exceptions with a formatted message.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <utility>

namespace anyattn::python {

template <class... Args>
[[noreturn]] void raise_type_error(fmt::format_string<Args...> format, Args&&... args) {
  throw nanobind::type_error(fmt::format(format, std::forward<Args>(args)...).c_str());
}

template <class... Args>
[[noreturn]] void raise_value_error(fmt::format_string<Args...> format, Args&&... args) {
  throw nanobind::value_error(fmt::format(format, std::forward<Args>(args)...).c_str());
}

}  // namespace anyattn::python
