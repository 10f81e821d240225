#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::sm90 {

// Kernels on wgmma and the copy engine, for Hopper alone: f16 and bf16, head dims to 256, every option.
std::unique_ptr<core::Kernel> make_family(const Gpu& gpu);

}  // namespace anyattn::cuda::sm90
