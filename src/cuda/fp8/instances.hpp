// The FP8 family lists its kernels here.
#pragma once

#include <vector>

#include "cuda/method.hpp"

namespace anyattn::cuda::fp8 {

std::vector<Method> methods();

}  // namespace anyattn::cuda::fp8
