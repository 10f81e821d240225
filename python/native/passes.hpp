// These are the calls that compute. anyattn/_native.pyi describes their arguments.
#pragma once

#include <nanobind/nanobind.h>

#include <anyattn/operands.hpp>
#include <cstdint>
#include <optional>

#include "call.hpp"
#include "settings.hpp"

namespace anyattn::python {

namespace nb = nanobind;

void attend(bool backward, nb::handle options, nb::handle tuning, const nb::dict& inputs, const nb::dict& on_host,
            const nb::dict& outputs, nb::handle exchange, std::optional<uintptr_t> stream, nb::handle allocate);

// Does the rest of `attend` for operands that `call` has bound. `q` is the object beside which `allocate` allocates.
void run_pass(Pass pass, const Settings& settings, const Call& call, anyattn_operands& operands,
              std::optional<uintptr_t> stream, nb::handle allocate, nb::handle q);

// An offset held in an array without axes serves every sequence, and such a scale every head.
void broadcast_single_values(anyattn_operands& operands, int32_t layout);

// A GPU can answer a bad index only with NaN, so this checks the host's originals of those that are uploaded.
void check_originals(const nb::dict& on_host, nb::handle exchange, int32_t pass, const anyattn_options& options,
                     anyattn_operands operands);

// Counts the forward passes that have been run or queued.
uint64_t forward_passes();

void merge(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse, nb::handle layout,
           nb::handle exchange, std::optional<uintptr_t> stream);

void append_kv(nb::handle k_cache, nb::handle v_cache, nb::handle k, nb::handle v, nb::handle slots, nb::handle on_host,
               nb::handle layout, nb::handle quantisation, nb::handle exchange, std::optional<uintptr_t> stream);

}  // namespace anyattn::python
