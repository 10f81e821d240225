// These functions give addresses within a DqAccum.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

// Points at the block that begins at a multiple of 16 rows and of 8 columns. The blocks to its right follow it.
ANYATTN_DEVICE float* dq_accum_at(const DqAccum& dq_accum, const Params& params, const Sequence& sequence, int head,
                                  int row, int column) {
  static_assert(1 << RowStats::kLog2AccumTile == 16);
  return dq_accum.data + (row_stats_index(params, sequence, head) + row) * dq_accum.columns + column * 16;
}

// Gives the offset from there to this lane's register `index` of a fragment of 16 rows.
template <AccumOrder kOrder>
ANYATTN_DEVICE int accum_offset(int index) {
  return kOrder == AccumOrder::by_register ? 32 * index + lane_index() : index / 4 * 128 + 4 * lane_index() + index % 4;
}

}  // namespace anyattn::cuda
