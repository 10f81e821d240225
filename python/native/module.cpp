#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <anyattn/device.hpp>
#include <exception>

#include "array.hpp"
#include "passes.hpp"
#include "unlocked.hpp"

namespace anyattn::python {
namespace {

PyObject* exception_type(anyattn_status status) {
  switch (status) {
    case ANYATTN_INVALID_ARGUMENT:
    case ANYATTN_UNSUPPORTED: return PyExc_ValueError;
    case ANYATTN_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (error.status() == ANYATTN_INTERRUPTED && PyErr_Occurred() != nullptr) return;  // a signal handler has raised
    PyErr_SetString(exception_type(error.status()), error.what());
  }
}

void define(nb::module_& module) {
  using nb::arg;
  find_main_thread();
  nb::register_exception_translator(translate);
  nb::class_<Device>(module, "Device")
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("description", &Device::description)
      .def_prop_ro("kernels", &Device::kernels);
  module.def("devices", &Device::all, nb::call_guard<Unlocked>());
  module.def("version", &version);
  module.def("set_num_threads", &set_num_threads, arg("n"));
  module.def("num_threads", &num_threads);
  module.def("empty_beside", &empty_beside, arg("like"), arg("shape"), arg("f32"));
  module.def("attend", &attend, arg("backward"), arg("options"), arg("tuning").none(), arg("inputs"), arg("on_host"),
             arg("outputs"), arg("exchange").none(), arg("stream").none(), arg("allocate").none());
  module.def("merge", &merge, arg("outs"), arg("lses"), arg("out"), arg("lse"), arg("layout").none(),
             arg("exchange").none(), arg("stream").none());
  module.def("append_kv", &append_kv, arg("k_cache"), arg("v_cache").none(), arg("k"), arg("v").none(), arg("slots"),
             arg("on_host").none(), arg("layout").none(), arg("exchange").none(), arg("stream").none());
}

}  // namespace
}  // namespace anyattn::python

NB_MODULE(_native, module) { anyattn::python::define(module); }  // NOLINT: nanobind's entry point
