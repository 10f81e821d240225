// The usual eager call on PyTorch's tensors skips the package's Python, which would be most of its host time. A
// function here returns None for any other call, which then takes the general way. anyattn/torch/_shortcut.py is the
// other half, and `pytorch` is its Hooks.
#pragma once

#include <nanobind/nanobind.h>

namespace anyattn::python {

namespace nb = nanobind;

// Returns out. A call that autograd must record goes to `record`, with its Form and its tensors.
nb::object shortcut(nb::handle pytorch, nb::handle q, nb::handle k, nb::handle v, const nb::dict& keywords,
                    nb::handle record);

// Returns out and lse for what `record` was given. `pair` is the Form.
nb::tuple shortcut_forward(nb::handle pytorch, const nb::tuple& pair, const nb::tuple& tensors);

// Returns a gradient or None for each argument of `record`. `saved` has out, lse and then the tensors.
nb::object shortcut_backward(nb::handle pytorch, const nb::tuple& pair, const nb::tuple& saved, nb::handle d_out);

}  // namespace anyattn::python
