// A given q_offset may leave most keys past the last that any query sees, as when a prompt fills the start of a static
// cache. The kernels then take a shorter problem, and the gradients of the other keys are only zeroed.
#pragma once

#include <memory>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {

// Gives null if the host knows of too few such keys.
std::unique_ptr<const core::Problem> without_unused_keys(const core::Problem& problem);

// Zeroes dk, dv and dbias from `first_key` on.
void zero_gradients_of_keys(const core::Problem& problem, int first_key, const core::Buffers& buffers, Stream stream);

}  // namespace anyattn::cuda
