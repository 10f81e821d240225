// This file gives Python what it needs while JAX traces and lowers a call. anyattn/_native.pyi describes the functions.
#pragma once

#include <nanobind/nanobind.h>

namespace anyattn::python::xla {

void define(nanobind::module_& module);

}  // namespace anyattn::python::xla
