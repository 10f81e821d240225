#pragma once

#include "cuda/host/family.hpp"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {

// Gives the Method that should take the least time, among those of the first one's head dim and variant.
const Method& cheapest(const Candidates& methods, const core::Problem& problem, const Gpu& gpu);

}  // namespace anyattn::cuda::sm90
