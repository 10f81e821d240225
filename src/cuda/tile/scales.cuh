// These functions give the scales of e4m3 operands for a work tile. Params::scale already has those of q and k that are
// numbers.
#pragma once

#include "cuda/tile/scheduler.cuh"
#include "rules/score.h"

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

// Turns Q K^T into scores, up to the softcap. A row's products count `scales` times.
template <class T, class Tile>
ANYATTN_DEVICE void scale_scores(Tile& s, const Params& params, const float (&scales)[Tile::kLaneRows]) {
  const float factor = params.softcap != 0 ? params.softcap_factor : params.scale;
  s.each([&](float& score, int r, int) { score = __fmul_rn(score, scales[r] * factor); });
  if (__builtin_expect(params.softcap == 0, 1)) return;
  s.each([&](float& score, int, int) {
    score = rules::softcapped(kIsF32<T> ? tanhf(score) : ptx::coarse_tanh(score), params.softcap);
  });
}

}  // namespace anyattn::cuda
