// Python's Options and Tuning tuples (anyattn/_arguments.py, anyattn/_tuning.py), read with errors that name the field.
#pragma once

#include <nanobind/nanobind.h>

#include <anyattn/options.hpp>
#include <optional>
#include <string>

namespace anyattn::python {

struct Settings {
  Options options;
  std::optional<std::string> device;
  bool always_stage = false;
};

// `tuning` may be None.
Settings read_settings(const nanobind::tuple& options, nanobind::handle tuning);

Layout read_layout(nanobind::handle layout);

}  // namespace anyattn::python
