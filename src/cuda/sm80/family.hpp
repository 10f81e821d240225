#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm80 {

// Kernels on mma.sync and cp.async, for every GPU from Ampere on: every dtype, head dim and option.
std::unique_ptr<core::Kernel> make_family(const Gpu& gpu);

}  // namespace anyattn::cuda::sm80
