// The sm80 family's kernels, preferred first. The .cu files that list them are compiled once for each dtype.
#pragma once

#include <vector>

#include "cuda/instance.hpp"

namespace anyattn::cuda::sm80 {

struct BackwardInstances {
  std::vector<Instance> main;
  Instance ordered_dq, bias_gradient;
};

template <core::DType>
std::vector<Instance> forward_instances();
template <core::DType>
BackwardInstances backward_instances();

struct Instances {
  std::vector<Instance> forward;
  BackwardInstances backward;
};

template <core::DType kDType>
const Instances& instances() {
  static const auto* const all = new Instances{forward_instances<kDType>(), backward_instances<kDType>()};
  return *all;
}

inline const Instances& instances(core::DType dtype) {
  if (dtype == core::DType::f32) return instances<core::DType::f32>();
  return dtype == core::DType::f16 ? instances<core::DType::f16>() : instances<core::DType::bf16>();
}

}  // namespace anyattn::cuda::sm80
