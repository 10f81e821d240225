// These functions give the scales of e4m3 operands for a work tile. Params::scale already has those of q and k that are
// numbers.
#pragma once

#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda {

ANYATTN_DEVICE float scale_of(const Params& params, const Strided& scales, const WorkTile& work) {
  const int batch_index = work.sequence.batch_index;
  return scales.data != nullptr && is_in_batch(params, batch_index)
             ? __ldca(&element<float>(scales, batch_index, work.kv_head))
             : 1;
}

ANYATTN_DEVICE float scale_of_products(const Params& params, const Scales& scales, const WorkTile& work) {
  return scale_of(params, scales.q, work) * scale_of(params, scales.k, work);
}

ANYATTN_DEVICE float scale_of_values(const Params& params, const Scales& scales, const WorkTile& work) {
  return scale_of(params, scales.v, work) * scales.v_number;
}

}  // namespace anyattn::cuda
