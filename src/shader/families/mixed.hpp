// A mixed batch is a varlen call with both prefills and decodes. A tiled program and split-KV run side by side, and
// each finds its own sequences by their lengths, so the host need not know them.
#pragma once

#include "core/problem.hpp"
#include "shader/planner.hpp"

namespace anyattn::shader {

// Tells whether a call may have sequences with few queries and many keys, and leaves the planner free to treat them
// apart.
bool may_be_mixed_batch(const core::Problem& problem);

// `tiled` is the forward program for the long sequences, and has these traits.
Schedule plan_mixed_batch(const core::Problem& problem, const drivers::Capabilities& device, ProgramTraits traits,
                          const Program& tiled);

}  // namespace anyattn::shader
