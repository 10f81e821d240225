// These macros make each of their Python strings once. Making them anew would take a good part of a small call.
#pragma once

#include <nanobind/nanobind.h>

#define ANYATTN_NAME(name)                                           \
  ([] {                                                              \
    static PyObject* const text = PyUnicode_InternFromString(#name); \
    return nanobind::handle(text);                                   \
  }())

#define ANYATTN_GET(source, name) nanobind::getattr(source, ANYATTN_NAME(name))
