#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda::decode {

// This family runs forward for 1 to 16 queries, with split-KV and packed GQA, on every GPU from Ampere on.
std::unique_ptr<core::Kernel> make_family(const Gpu& gpu);

}  // namespace anyattn::cuda::decode
