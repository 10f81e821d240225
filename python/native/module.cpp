#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <anyattn/device.hpp>
#include <anyattn/operands.hpp>
#include <exception>
#include <string_view>

#include "array.hpp"
#include "mps.hpp"
#include "openmp.hpp"
#include "passes.hpp"
#include "plans.hpp"
#include "shortcut.hpp"
#include "unlocked.hpp"
#include "xla/tracing.hpp"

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
    // The exception that a signal handler has raised is left in place.
    if (error.status() == ANYATTN_INTERRUPTED && PyErr_Occurred() != nullptr) return;
    PyErr_SetString(exception_type(error.status()), error.what());
  }
}

// Returns the name that NumPy and PyTorch give to an operand's dtype, or "floats" if it may have several.
std::string_view dtype_name(const detail::OperandTraits& operand) {
  switch (operand.dtypes) {
    case detail::DTypes::floats: return "floats";
    case detail::DTypes::f32: return "float32";
    case detail::DTypes::i32: return "int32";
    case detail::DTypes::i64: return "int64";
    case detail::DTypes::boolean: return "bool";
  }
  nb::raise("an operand has unknown dtypes");
}

// Returns the table of operands, from which Python derives its conversions and gradients. _native.pyi has its columns.
nb::dict operands() {
  nb::dict table;
  for (const detail::OperandTraits& operand : detail::kOperands) {
    nb::dict row;
    row["dtype"] = dtype_name(operand);
    row["is_input"] = operand.in_forward == Access::read;
    row["gradient_of"] = operand.gradient_of ? nb::cast(detail::traits_of(*operand.gradient_of).name) : nb::none();
    table[nb::cast(operand.name)] = row;
  }
  return table;
}

void define(nb::module_& module) {
  using nb::arg;
  find_main_thread();
  nb::register_exception_translator(translate);
  nb::class_<Device>(module, "Device")
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("description", &Device::description)
      .def_prop_ro("kernels", &Device::kernels);
  nb::class_<MpsTensor>(module, "MpsTensor")
      .def(nb::init<uintptr_t, uint64_t, uint8_t, uint8_t, std::vector<int64_t>, std::vector<int64_t>>());
  module.def("start_mps", &start_mps, arg("address_of"));
  module.def("devices", &Device::all, nb::call_guard<Unlocked>());
  module.def("open", &Device::open, arg("name"), nb::call_guard<Unlocked>());
  module.def("current_stream", &current_stream, arg("exchange"), arg("cuda_index"));
  module.def("forward_passes", &forward_passes);
  module.def("plans_made", &plans_made);
  module.def("operands", &operands);
  module.def("version", &version);
  module.def("set_num_threads", &set_num_threads, arg("n"));
  module.def("num_threads", &num_threads);
  module.def("borrow_openmp", &borrow_openmp, arg("library").none());
  module.def("empty_beside", &empty_beside, arg("like"), arg("shape"), arg("f32"));
  module.def("attend", &attend, arg("backward"), arg("options"), arg("tuning").none(), arg("inputs"), arg("on_host"),
             arg("outputs"), arg("exchange").none(), arg("stream").none(), arg("allocate").none());
  module.def("shortcut", &shortcut, arg("pytorch"), arg("q").none(), arg("k").none(), arg("v").none(), arg("keywords"),
             arg("record"));
  module.def("patched_shortcut", &patched_shortcut);
  module.def("shortcut_forward", &shortcut_forward);
  module.def("shortcut_backward", &shortcut_backward);
  module.def("merge", &merge, arg("outs"), arg("lses"), arg("out"), arg("lse"), arg("layout").none(),
             arg("exchange").none(), arg("stream").none());
  module.def("append_kv", &append_kv, arg("k_cache"), arg("v_cache").none(), arg("k"), arg("v").none(), arg("slots"),
             arg("on_host").none(), arg("layout").none(), arg("quantisation"), arg("exchange").none(),
             arg("stream").none());
#ifdef ANYATTN_HAS_XLA
  xla::define(module);
#endif
}

}  // namespace
}  // namespace anyattn::python

NB_MODULE(_native, module) { anyattn::python::define(module); }  // NOLINT: This is nanobind's entry point.
