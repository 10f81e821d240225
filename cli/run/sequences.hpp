#pragma once

#include <anyattn/options.hpp>

#include "cli/run/sources.hpp"

namespace anyattn::cli {

// Refuses wrong lengths, offsets and page numbers, which a GPU could answer only with NaN. It also gives a varlen batch
// its longest lengths, and moves a single q_offset into the options. `on_host` describes a forward pass.
void apply_sequence_tensors(const Sources& sources, Operands& on_host, Options& options);

}  // namespace anyattn::cli
