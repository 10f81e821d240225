#pragma once

#include <vector>

#include "cuda/instance.hpp"

namespace anyattn::cuda::decode {

struct Instances {
  std::vector<Instance> attend, attend_unaligned;  // The narrowest come first.
  EntryPoint combine_splits;                       // It takes a warp for each packed GQA row.
};

// instances.cu is compiled once for each element type.
template <class T>
Instances instances_of();

// Gives the kernel that fills the tables of splits, in one block.
EntryPoint plan_splits_kernel();

}  // namespace anyattn::cuda::decode
