// The GEMMs of this family make S^T and O^T, so that eight rows fill the tensor cores.
#pragma once

#include "cuda/tile/fragment.cuh"

namespace anyattn::cuda::cache {

// This is a warp's tile of f32 values, as mma accumulates its transpose. A lane's (r, c) lies at row row_of(r) and
// column 8 c + lane_row().
template <int kRows, int kColumns>
struct TransposedFragment : LaneValues<TransposedFragment<kRows, kColumns>> {
  static constexpr int kLaneRows = kRows / 4;
  static constexpr int kLaneColumns = kColumns / 8;

  float blocks[kRows / 8][kColumns / 16][4];

  ANYATTN_DEVICE static int row_of(int r) { return lane_column() + column_step(r); }

  ANYATTN_DEVICE float& operator()(int r, int c) { return blocks[r / 2][c / 2][c % 2 * 2 + r % 2]; }
  ANYATTN_DEVICE float operator()(int r, int c) const { return blocks[r / 2][c / 2][c % 2 * 2 + r % 2]; }
};

}  // namespace anyattn::cuda::cache
