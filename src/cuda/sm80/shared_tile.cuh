#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::sm80 {

// How a tile keeps its accesses free of bank conflicts. Padding each row by 16 bytes leaves every address a base plus a
// constant. Swizzling permutes the 16-byte pieces of each 128-byte line, which stays whole: an H100 then streams from
// memory 3% faster.
enum class Banks : uint8_t { padded, swizzled };

// A row-major tile in shared memory.
template <class T, int kRows, int kColumns, Banks kBanks = Banks::padded>
struct alignas(kBanks == Banks::padded ? 16 : 128) SharedTile {
  static constexpr int kVector = 16 / sizeof(T);

  T at[kRows][kColumns + (kBanks == Banks::padded ? kVector : 0)];

  // A swizzled tile's `first` is a multiple of 8.
  template <int kCount>
  ANYATTN_DEVICE const auto& rows_from(int first) const {
    return *reinterpret_cast<const SharedTile<T, kCount, kColumns, kBanks>*>(at[first]);
  }

  // Of the 16 bytes at a thread's own place, moved by a constant number of rows and columns.
  ANYATTN_DEVICE uint32_t address(int row, int column, int down, int across) const {
    if constexpr (kBanks == Banks::padded) {
      return ptx::shared_address(&at[row][column]) + down * sizeof at[0] + across * sizeof(T);
    } else {
      const uint32_t piece = ((column + across) * sizeof(T)) ^ ((row + down) & 7) * 16;
      return ptx::shared_address(at[row]) + down * sizeof at[0] + piece;
    }
  }

  // Begins to copy the corner of `from`, with zeros past its edges. The whole block calls this.
  template <int kThreads>
  ANYATTN_DEVICE void fetch(const Rows<T>& from) {
    constexpr int kThreadsInRow = kColumns / kVector;
    constexpr int kRowsAtOnce = kThreads / kThreadsInRow;
    static_assert(kThreads % kThreadsInRow == 0 && kRows % kRowsAtOnce == 0);
    const int row = threadIdx.x / kThreadsInRow;
    const int column = threadIdx.x % kThreadsInRow * kVector;
    const int rows_left = column < from.columns ? from.used - row : 0;
    const T* source = from.data + row * from.stride + column;
#pragma unroll
    for (int step = 0; step < kRows; step += kRowsAtOnce) {
      ptx::copy_async(address(row, column, step, 0), source, step < rows_left);
      source += kRowsAtOnce * from.stride;
    }
  }

  // Like fetch, for rows that lie anywhere: start_of(row) gives each one's address, or null for zeros.
  template <int kThreads, class StartOf>
  ANYATTN_DEVICE void gather(const T* any_address, int columns, const StartOf& start_of) {
    constexpr int kThreadsInRow = 8;
    constexpr int kRowsAtOnce = kThreads / kThreadsInRow;
    static_assert(kRows % kRowsAtOnce == 0 && kColumns % (kThreadsInRow * kVector) == 0);
    const int row = threadIdx.x / kThreadsInRow;
    const int column = threadIdx.x % kThreadsInRow * kVector;
    const T* starts[kRows / kRowsAtOnce];
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) starts[pass] = start_of(row + pass * kRowsAtOnce);
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) {
      const int columns_left = starts[pass] == nullptr ? 0 : columns - column;
      const T* const source = (starts[pass] == nullptr ? any_address : starts[pass]) + column;
#pragma unroll
      for (int step = 0; step < kColumns; step += kThreadsInRow * kVector) {
        ptx::copy_async(address(row, column, pass * kRowsAtOnce, step), source + step, step < columns_left);
      }
    }
  }

  // From k or v, paged or not.
  template <int kThreads>
  ANYATTN_DEVICE void gather_keys(const Params& params, const Matrix& matrix, const Sequence& sequence, int kv_head,
                                  int first_key, int first_column, int columns) {
    const T* const head = static_cast<const T*>(matrix.data) + kv_head * matrix.head + first_column;
    gather<kThreads>(head, columns - first_column, [&](int row) {
      // Looking up a real key for every row keeps the table's loads free of branches.
      const rules::PageRow place = place_of_key(params, sequence, min(first_key + row, sequence.band.keys - 1));
      return first_key + row < sequence.band.keys ? head + place.page * matrix.batch + place.row * matrix.row : nullptr;
    });
  }

  template <class Tile>
  ANYATTN_DEVICE void store(const Tile& tile, int first_row, int first_column) {
    static_assert(kBanks == Banks::padded);
    T* const corner = &at[first_row + lane_row()][first_column + lane_column()];
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
#pragma unroll
      for (int c = 0; c < Tile::kLaneColumns; c += 2) {
        T* const pair = corner + row_step(r) * (kColumns + kVector) + column_step(c);
        if constexpr (kIsF32<T>) {
          *reinterpret_cast<float2*>(pair) = {tile(r, c), tile(r, c + 1)};
        } else {
          *reinterpret_cast<uint32_t*>(pair) = ptx::pack<T>(tile(r, c), tile(r, c + 1));
        }
      }
    }
  }
};

// Makes every thread's fetches visible to the block.
ANYATTN_DEVICE void finish_fetches() {
  ptx::wait_for_copies();
  __syncthreads();
}

}  // namespace anyattn::cuda::sm80
