#pragma once

#include <cstdint>
#include <functional>

#include "core/operand.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {

// Lends `work` memory for what it queues on `stream`. A GPU without memory pools, such as a fractional vGPU, makes the
// call wait for that work.
void lend_scratch(const Gpu& gpu, uint64_t bytes, cudaStream_t stream, const std::function<void(core::Buffer)>& work);

}  // namespace anyattn::cuda
