// A server keeps all its sequences in one cache, and only the mask hides them from each other. A hidden key still
// enters anyattn's GEMMs with a weight of 0, so a NaN in one request would reach the others. ggml's own kernel skips
// such keys, and these functions give its results.
#pragma once

#include <anyattn/attention.hpp>

#include "abi.hpp"

namespace anyattn::ggml {

bool holds_nan(const Tensor& node);

// Runs forward with the keys that the mask, which is the bias, leaves visible as key_indices. That is slow, but reads
// no others.
void run_on_visible_keys(const Attention& attention, const Operands& operands, const Launch& launch);

}  // namespace anyattn::ggml
