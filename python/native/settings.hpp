// This file reads Python's Options (anyattn/_options.py) and Tuning (anyattn/_tuning.py) by their fields' names.
#pragma once

#include <nanobind/nanobind.h>

#include <anyattn/cache.hpp>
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
Settings read_settings(nanobind::handle options, nanobind::handle tuning);

// Reads the numbers and the formats of a Quantisation (anyattn/_formats.py), but not its arrays.
Quantisation read_quantisation(nanobind::handle source);

Layout read_layout(nanobind::handle layout);

}  // namespace anyattn::python
