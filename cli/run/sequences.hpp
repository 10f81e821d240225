#pragma once

#include <anyattn/options.hpp>

#include "cli/run/sources.hpp"

namespace anyattn::cli {

// The library never reads lengths, offsets and pages on the host, so it can only clamp wrong ones. Here they are at
// hand: this refuses wrong ones, gives a packed batch its longest lengths, and moves a single q_offset into the
// options.
void apply_sequence_tensors(const Sources& sources, Operands& operands, Options& options);

}  // namespace anyattn::cli
