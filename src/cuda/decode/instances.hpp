#pragma once

#include <vector>

#include "cuda/instance.hpp"

namespace anyattn::cuda::decode {

struct Instances {
  std::vector<Instance> attend, attend_unaligned;  // narrowest first
  Entry plan_splits;
  Entry merge_splits;  // a warp for each folded row
};

const Instances& instances(core::DType dtype);

}  // namespace anyattn::cuda::decode
