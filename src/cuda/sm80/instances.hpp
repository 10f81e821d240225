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
  bool gathers = false;  // It can read pages and an unaligned cache, and follow a work list.
  bool packs_heads = false;
  int warps_across = 1;  // So many warps share their scores, and each takes a part of the head dim.
  bool only_for_turing = false;
};

// These kernels spend their time much alike, so one formula gives all their Costs from these nanoseconds.
struct Rates {
  double per_score, per_general_score, per_product;
  double per_warp, per_inner_element;          // These two also count in each step.
  double per_warp_of_work, per_outer_element;  // These two count once in a work tile.
};

template <class T>
Method method_of(const Instance& instance, const Config& config, Side side) {
  constexpr Rates kForward = kIsF32<T> ? Rates{0.02, 0.02, 0.0036, 135, 0.0012, 101, 0.046}
                                       : Rates{0.001, 0.047, 0.00043, 37, 0.011, 81, 0.061};
  constexpr Rates kBackward =
      kIsF32<T> ? Rates{0.15, 0.29, 0.0068, 200, 0.0079, 88, 0.17} : Rates{0.025, 0.13, 0.0014, 56, 0.025, 85, 0.11};
  const bool is_forward = side == Side::queries;
  const Rates& rates = is_forward ? kForward : kBackward;
  const int outer = is_forward ? config.block_q : config.block_kv;
  const int inner = is_forward ? config.block_kv : config.block_q;
  const int repeats = is_forward ? config.warps_across : 1;  // So many warps find the same probabilities.
  const double per_score = (config.variant == Variant::plain ? rates.per_score : rates.per_general_score * repeats) +
                           (rates.per_product * config.dim);
  const double per_step =
      (outer * inner * per_score) + (config.warps * rates.per_warp) + (inner * config.dim * rates.per_inner_element);
  const double per_work = (config.warps * rates.per_warp_of_work) + (outer * config.dim * rates.per_outer_element);
  const double per_atomic_step = is_forward ? 0 : 0.03 * config.block_q * config.dim;
  // Alone, a block has too few warps to fill the pipelines, and waits for memory in each step.
  const int start = (repeats == 1 ? 1800 : 2500) + (config.gathers ? 900 : 0);
  const Latency latency{start, 350, std::max(12.0F / static_cast<float>(config.warps), 1.0F), config.blocks_per_sm};
  return {instance,
          {{instance, side}},
          {static_cast<int>(per_step), static_cast<int>(per_work), static_cast<int>(per_atomic_step)},
          DqSum::none,
          config.packs_heads,
          config.gathers,
          !is_forward && config.variant >= Variant::general,
          latency};
}

struct BackwardInstances {
  std::vector<Method> main;
  // Of each of these, a call takes the first that fits the GPU and is wide enough.
  std::vector<Instance> separate_dq, bias_gradient;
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
