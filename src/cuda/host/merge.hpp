#pragma once

#include "core/backend.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {

void run_merge(core::Device& device, const core::Merge& merge, Stream stream);

}  // namespace anyattn::cuda
