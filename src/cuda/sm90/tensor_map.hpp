#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::sm90 {

// With boxes of the tiling's sizes. The map of an absent matrix stays blank.
Maps make_maps(const Params& params, const Tiling& tiling);

}  // namespace anyattn::cuda::sm90
