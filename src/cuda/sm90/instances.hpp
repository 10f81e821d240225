// The sm90 family lists its kernels here. The .cu files with their tuning tables are compiled once for each element
// type.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/instance.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::sm90 {

// These are the gradients that one part of backward makes.
enum class Outputs : uint8_t { all, dk_dv, dk, dv, dq };

// Costs are nanoseconds on an H100, fitted to timings over many lengths. Only their ratios matter, and only among
// methods of one head dim and variant.
struct Costs {
  int per_step;  // Each step of the main loop costs this.
  int per_work;  // Each work tile costs this besides.
};

struct Part : Tiling {
  Side side;  // The work tiles lie along this side.
  Costs costs;
};

// A Method is one way to run a pass. It is a kernel, each row of whose grid does one part. The first part's tiling
// stands for the whole.
struct Method : Instance {
  std::vector<Part> parts;
  bool accumulates_dq;
};

template <class T>
std::vector<Method> forward_methods();
template <class T>
std::vector<Method> backward_methods();

}  // namespace anyattn::cuda::sm90
