// Addresses within DqSums.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

// The block that begins at a multiple of 16 rows and of 8 columns. The blocks to its right follow it.
ANYATTN_DEVICE float* dq_sums_at(const DqSums& sums, const Params& params, const Sequence& sequence, int head, int row,
                                 int column) {
  static_assert(1 << RowTerms::kLog2TileOfSums == 16);
  return sums.data + (row_terms_index(params, sequence, head) + row) * sums.columns + column * 16;
}

// From there to this lane's register `index` of a fragment of 16 rows.
template <SumOrder kOrder>
ANYATTN_DEVICE int sum_offset(int index) {
  return kOrder == SumOrder::by_register ? 32 * index + lane_index() : index / 4 * 128 + 4 * lane_index() + index % 4;
}

}  // namespace anyattn::cuda
