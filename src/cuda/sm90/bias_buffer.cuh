// A lane's elements of a bias lie scattered, and loading them one by one stalls a consumer for longer than its GEMMs
// take. So each warp copies its patch of a 16-bit bias in whole vectors, a step ahead, and then reads it from
// here with ldmatrix.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/patch.cuh"

namespace anyattn::cuda::sm90 {

// The buffer's rows are queries, as the bias's are, whichever side runs down the fragment.
template <class T, Side kDown, int kColumns>
class alignas(128) BiasBuffer {
 public:
  // The whole warp calls this. It replaces any patch that is still on its way. What lies past the tensor's edges
  // becomes 0.
  template <class Place>
  ANYATTN_DEVICE void fetch(const Place& patch) {
    const Params& params = patch.params;
    const Strided& bias = params.bias;
    constexpr int kRowsAtOnce = 32 / kLanesInRow;
    const int row = lane_index() / kLanesInRow;
    const int vector = lane_index() % kLanesInRow;
    const int query = (kQueriesDown ? patch.first_down : patch.first_across) + row;
    const int key = (kQueriesDown ? patch.first_across : patch.first_down) + 8 * vector;
    const T* source =
        static_cast<const T*>(bias.data) + index_of(bias, patch.head.batch_index, patch.head.index, query) + key;
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce, source += kRowsAtOnce * bias.row) {
#pragma unroll
      for (int across = 0; across < kVectors; across += kLanesInRow) {
        ptx::cp_async(address(row + down, vector + across), source + 8 * across,
                      down < params.q_len - query && 8 * across < params.kv_len - key);
      }
    }
  }

  // Calls visit(r, c, bias) for each of the lane's elements, once they have arrived.
  template <class Visit>
  ANYATTN_DEVICE void each(const Visit& visit) const {
    ptx::cp_async_wait_all();
    __syncwarp();
    const int matrix = lane_index() / 8;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t pairs[4];
      if constexpr (kQueriesDown) {
        ptx::ldmatrix(pairs, address(lane_index() % 16, 2 * step + matrix / 2));
      } else {
        ptx::ldmatrix_transposed(pairs, address(16 * step + matrix / 2 * 8 + lane_index() % 8, matrix % 2));
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float2 pair = ptx::unpack<T>(pairs[index]);
        visit(index % 2, 4 * step + index / 2 * 2, pair.x);
        visit(index % 2, 4 * step + index / 2 * 2 + 1, pair.y);
      }
    }
  }

 private:
  static constexpr bool kQueriesDown = kDown == Side::queries;
  static constexpr int kRows = kQueriesDown ? 16 : kColumns;
  static constexpr int kVectors = kQueriesDown ? kColumns / 8 : 2;
  static constexpr int kLanesInRow = kVectors % 8 == 0 ? 8 : kVectors % 4 == 0 ? 4 : 2;

  // Runs of kLanesInRow vectors lie one below the other, and are swizzled so that eight rows use all the banks.
  ANYATTN_DEVICE uint32_t address(int row, int vector) const {
    const int swizzle = row % 8 / (8 / kLanesInRow);
    return ptx::shared_address(vectors_[vector / kLanesInRow][row] + (vector % kLanesInRow ^ swizzle));
  }

  uint4 vectors_[kVectors / kLanesInRow][kRows][kLanesInRow];
};

}  // namespace anyattn::cuda::sm90
