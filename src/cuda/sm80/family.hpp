#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm80 {

// This family uses mma.sync and cp.async. It runs every dtype, head dim and option on every GPU from Ampere on.
std::unique_ptr<core::Kernel> make_family(const Gpu& gpu);

}  // namespace anyattn::cuda::sm80
