// The MLA kernel takes these arguments beside Params.
#pragma once

#include <vector>

#include "cuda/method.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda::mla {

struct Arguments {
  Schedule schedule;
  KeyIndices indices;
  bool v_within_k;
  bool has_plain_scores;
};

// forward.cu is compiled once for each 16-bit element type.
template <class T>
std::vector<Method> methods();

}  // namespace anyattn::cuda::mla
