// The usual eager call on PyTorch's tensors skips the package's Python, which would be most of its host time. A
// function here returns None for any other call, which then takes the general way. anyattn/torch/_shortcut.py is the
// other half, and `pytorch` is its Hooks.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

namespace anyattn::python {

namespace nb = nanobind;

// Returns out. A call that autograd must record goes to `record`, with its Form and its tensors.
nb::object shortcut(nb::handle pytorch, nb::handle q, nb::handle k, nb::handle v, const nb::dict& keywords,
                    nb::handle record);

// Is a kernel for aten::scaled_dot_product_attention in PyTorch's dispatcher. `patch` is the Hooks of
// anyattn/torch/_override.py. The operator's own arguments begin at `first`. Any other call goes to `general` as it
// came.
nb::object patched_shortcut(nb::handle pytorch, nb::handle patch, size_t first, nb::handle general,
                            const nb::args& arguments, const nb::kwargs& keywords);

// Returns out and lse for what `record` was given.
nb::tuple shortcut_forward(nb::handle pytorch, nb::handle given_form, const nb::tuple& tensors);

// Returns a gradient or None for each argument of `record`. `saved` has out, lse and then the tensors.
nb::object shortcut_backward(nb::handle pytorch, nb::handle given_form, const nb::tuple& saved, nb::handle d_out);

}  // namespace anyattn::python
