#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace anyattn::python {

template <class... Parts>
[[noreturn]] void raise_type_error(const Parts&... parts) {
  throw nanobind::type_error((std::string() += ... += parts).c_str());
}

template <class... Parts>
[[noreturn]] void raise_value_error(const Parts&... parts) {
  throw nanobind::value_error((std::string() += ... += parts).c_str());
}

}  // namespace anyattn::python
