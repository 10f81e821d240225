#pragma once

#include <cstddef>
#include <span>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm90 {

// Gives the index of the Method that should take the least time, among those of the first one's head dim and variant.
size_t cheapest(std::span<const Instance* const> methods, const core::Problem& problem, const Gpu& gpu);

}  // namespace anyattn::cuda::sm90
