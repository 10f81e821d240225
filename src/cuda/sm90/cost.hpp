#pragma once

#include <cstddef>
#include <span>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm90 {

// Which of these Methods, among those of the first one's head dim and variant, should take the least time.
size_t cheapest(std::span<const Instance* const> methods, const core::Problem& problem, const Gpu& gpu);

}  // namespace anyattn::cuda::sm90
