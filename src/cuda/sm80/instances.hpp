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
  Costs costs;
  Waits waits;
};

inline Method method_of(const Instance& instance, const Config& config, Side side) {
  const bool is_forward = side == Side::queries;
  Method method{instance, {{instance, side}}, config.costs};
  method.packs_heads = config.packs_heads;
  method.gathers = config.gathers;
  method.can_add_dbias = !is_forward && config.variant >= Variant::general;
  // Alone, a block has too few warps to fill the pipelines, and waits for memory in each step.
  method.latency = {config.waits, std::max(12.0 / config.warps, 1.0), config.blocks_per_sm};
  method.per_score = is_forward ? ScoreCosts{.dropout = 0.042, .bias = 0.08, .ragged_bias = 0.08}
                                : ScoreCosts{.dropout = 0.079, .bias = 0.092, .ragged_bias = 0.21};
  if (config.dim > 128) {
    method.skippable = is_forward ? 0.62 : 0.86;
  } else {
    method.skippable = is_forward ? 0.15 : 0.29;
  }
  return method;
}

struct BackwardInstances {
  std::vector<Method> main;
  // Of each of these, a call takes the first that fits the GPU and is wide enough.
  std::vector<Instance> separate_dq, bias_gradient;
  Instance relative_bias_gradient;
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
