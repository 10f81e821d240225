// The sm80 family lists its kernels here, preferred first. The .cu files with their tuning tables are compiled once for
// each element type.
#pragma once

#include <vector>

#include "cuda/instance.hpp"

namespace anyattn::cuda::sm80 {

// This is one row of a tuning table. Forward always has four warps.
struct Config {
  int dim, block_q, block_kv;
  int warps = 4;
  Variant variant;
};

struct BackwardInstances {
  std::vector<Instance> main;
  Instance ordered_dq, bias_gradient;
};

template <class T>
std::vector<Instance> forward_instances();
template <class T>
BackwardInstances backward_instances();

struct Instances {
  std::vector<Instance> forward;
  BackwardInstances backward;
};

const Instances& instances(core::DType compute_type);

}  // namespace anyattn::cuda::sm80
