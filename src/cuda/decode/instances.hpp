#pragma once

#include <vector>

#include "cuda/instance.hpp"

namespace anyattn::cuda::decode {

struct Instances {
  std::vector<Instance> attend, attend_unaligned;  // narrowest first
  Entry merge_splits;                              // a warp for each folded row
};

// instances.cu is compiled once for each element type.
template <class T>
Instances instances_of();

// Gives the kernel that fills the tables of splits, in one block.
Entry plan_splits_kernel();

}  // namespace anyattn::cuda::decode
