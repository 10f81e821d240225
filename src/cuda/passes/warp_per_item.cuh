// This is the base of kernels in which each warp takes one point of a four-axis grid.
#pragma once

#include "core/operand.hpp"
#include "core/rounding.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/instance.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

struct WarpPerItem {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 4;

  static Grid grid(const core::Axes& counts) {
    return {divide_up(counts.batch * counts.head * counts.row * counts.column, kWarps)};
  }

  // The last block's spare warps get a batch index of counts.batch or more.
  ANYATTN_DEVICE static core::Axes item(const core::Axes& counts) {
    const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
    const int64_t row = index / counts.column;
    const int64_t pair = row / counts.row;
    return {pair / counts.head, pair % counts.head, row % counts.row, index % counts.column};
  }
};

__host__ __device__ inline core::Axes whole_rows(const core::Axes& extent) {
  return {extent.batch, extent.head, extent.row, 1};
}

ANYATTN_DEVICE int64_t index_of(const Strided& tensor, const core::Axes& row, int64_t column = 0) {
  return index_of(tensor, row.batch, row.head, row.row, column);
}

}  // namespace anyattn::cuda
