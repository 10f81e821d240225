// The sm80 family lists its kernels here. The .cu files with their tuning tables are compiled once for each element
// type.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/method.hpp"

namespace anyattn::cuda::sm80 {

// This is one row of a tuning table.
struct Config {
  int dim, block_q, block_kv;
  int warps = 4;
  int blocks_per_sm = 8 / warps;  // This bounds its registers.
  Variant variant;
  bool gathers = false;  // It can read pages and an unaligned cache.
};

// These kernels spend their time much alike, so one formula gives all their costs. A step has 2 GEMMs in forward, and 5
// in backward.
template <class T>
Method method_of(const Instance& instance, const Config& config, Side side) {
  const bool is_forward = side == Side::queries;
  const double flops_per_nanosecond = kIsF32<T> ? 400 : 4000;
  const double per_score = (config.variant == Variant::plain ? 0.025 : 0.05) * (is_forward ? 1 : 2) +
                           (2 * (is_forward ? 2 : 5) * config.dim / flops_per_nanosecond);
  const double per_warp_step = is_forward ? 30 : 45;
  const double per_warp = (is_forward ? 90 : 120) + (0.25 * config.dim);
  const Costs costs{static_cast<int>((config.block_q * config.block_kv * per_score) + (config.warps * per_warp_step)),
                    static_cast<int>(config.warps * per_warp)};
  return {instance, {{instance, side, costs}}, DqSum::none, false, config.gathers, std::max(7.0F / static_cast<float>(config.warps), 1.0F)};
}

struct BackwardInstances {
  std::vector<Method> main;
  Instance ordered_dq;
  std::vector<Instance> bias_gradient;  // The narrowest comes first, and the last is chunked.
};

template <class T>
std::vector<Method> forward_methods();
template <class T>
BackwardInstances backward_instances();

struct Instances {
  std::vector<Method> forward;
  BackwardInstances backward;
};

const Instances& instances(core::DType compute_type);

}  // namespace anyattn::cuda::sm80
