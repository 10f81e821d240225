// The sm90 family's kernels. The .cu files that list them are compiled once for each dtype.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/instance.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::sm90 {

// Which gradients a part of backward makes.
enum class Makes : uint8_t { all, dk_dv, dk, dv, dq };

// Nanoseconds on an H100, fitted to timings over many lengths. Only their ratios matter.
struct Costs {
  int per_step;  // for each tile that streams past
  int per_work;  // for each tile that is kept
};

struct Part : Tiling {
  Side side;  // of the tiles that a block keeps
  Costs costs;
};

// One way to run a pass: a kernel, each row of whose grid does one part. The first part's tiling stands for the whole.
struct Method : Instance {
  std::vector<Part> parts;
  bool adds_dq;
};

template <class T>
std::vector<Method> forward_methods();
template <class T>
std::vector<Method> backward_methods();

}  // namespace anyattn::cuda::sm90
