#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::sm90 {

// Makes TMA's tensor maps, with boxes of the tiling's sizes. The map of an absent matrix stays blank.
TensorMaps make_tensor_maps(const Params& params, const Tiling& tiling);

}  // namespace anyattn::cuda::sm90
