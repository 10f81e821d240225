#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm90 {

// This family uses wgmma and TMA, on Hopper alone. It runs f16 and bf16 with head dims to 256.
std::unique_ptr<core::Kernel> make_family(const Gpu& gpu);

}  // namespace anyattn::cuda::sm90
