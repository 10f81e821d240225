// The sm90 family lists its kernels here. The .cu files with their tuning tables are compiled once for each element
// type.
#pragma once

#include <vector>

#include "cuda/method.hpp"

namespace anyattn::cuda::sm90 {

template <class T>
std::vector<Method> forward_methods();
template <class T>
std::vector<Method> backward_methods();

}  // namespace anyattn::cuda::sm90
