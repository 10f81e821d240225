#pragma once

#include <algorithm>
#include <bit>

#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::sm80 {

// A tile avoids bank conflicts in one of two ways. Padding each row by 16 bytes leaves every address a base plus a
// constant. Swizzling permutes the 16-byte pieces of each 128-byte line, which stays whole: an H100 then streams from
// memory 3% faster.
enum class Banks : uint8_t { padded, swizzled };

// In a gather the warps take the rows in turn, and each lane finds where one of its warp's rows lies. This gives that
// row.
template <int kThreads>
ANYATTN_DEVICE int row_to_find() {
  return lane_index() * (kThreads / 32) + threadIdx.x / 32;
}

// This is where a lane's key of a tile lies, in both k and v, whether they are paged or not.
struct KeyPlace : rules::PageRow {
  bool exists;
};

// Every lane looks up a key in use, which keeps the table's load free of branches. The first key in use stands in for
// those before it, whose P is 0.
template <int kThreads>
ANYATTN_DEVICE KeyPlace find_key(const Params& params, const Sequence& sequence, int first_key) {
  const int key = first_key + row_to_find<kThreads>();
  const int in_use = max(min(key, sequence.band.keys - 1), rules::first_key_in_use(sequence.band));
  return {place_of_key(params, sequence, in_use), key < sequence.band.keys};
}

// This is a row-major tile in shared memory.
template <class T, int kRows, int kColumns, Banks kBanks = Banks::padded>
struct alignas(kBanks == Banks::padded ? 16 : 128) SharedTile {
  static constexpr int kVector = 16 / sizeof(T);

  T at[kRows][kColumns + (kBanks == Banks::padded ? kVector : 0)];

  // A swizzled tile's `first` is a multiple of 8.
  template <int kCount>
  ANYATTN_DEVICE const auto& rows_from(int first) const {
    return *reinterpret_cast<const SharedTile<T, kCount, kColumns, kBanks>*>(at[first]);
  }

  // Gives the address of the 16 bytes at a thread's own place, moved by a constant number of rows and columns.
  ANYATTN_DEVICE uint32_t address(int row, int column, int down, int across) const {
    if constexpr (kBanks == Banks::padded) {
      return ptx::shared_address(&at[row][column]) + down * sizeof at[0] + across * sizeof(T);
    } else {
      const uint32_t piece = ((column + across) * sizeof(T)) ^ ((row + down) & 7) * 16;
      return ptx::shared_address(at[row]) + down * sizeof at[0] + piece;
    }
  }

  // Begins to copy the corner of `from`, with zeros past its edges and in the first `skipped` rows. The whole block
  // calls this.
  template <int kThreads>
  ANYATTN_DEVICE void fetch(const Rows<T>& from, int skipped = 0) {
    constexpr int kThreadsInRow = kColumns / kVector;
    constexpr int kRowsAtOnce = kThreads / kThreadsInRow;
    static_assert(kThreads % kThreadsInRow == 0 && kRows % kRowsAtOnce == 0);
    const int row = threadIdx.x / kThreadsInRow;
    const int column = threadIdx.x % kThreadsInRow * kVector;
    const int rows_left = column < from.columns ? from.used - row : 0;
    const T* source = from.data + row * from.stride + column;
#pragma unroll
    for (int step = 0; step < kRows; step += kRowsAtOnce) {
      ptx::cp_async(address(row, column, step, 0), source, step < rows_left && step >= skipped - row);
      source += kRowsAtOnce * from.stride;
    }
  }

  // Takes row n from the first of row_of(n).
  template <int kThreads, class RowOf>
  ANYATTN_DEVICE void fetch_each_row(const RowOf& row_of) {
    constexpr int kThreadsInRow = std::min(kColumns / kVector, std::max(kThreads / kRows, 4));
    const int column = threadIdx.x % kThreadsInRow * kVector;
#pragma unroll 1
    for (int row = threadIdx.x / kThreadsInRow; row < kRows; row += kThreads / kThreadsInRow) {
      const Rows<T> from = row_of(row);
#pragma unroll
      for (int step = 0; step < kColumns; step += kThreadsInRow * kVector)
        ptx::cp_async(address(row, column, 0, step), from.data + column + step,
                      from.used > 0 && step < from.columns - column);
    }
  }

  // Fetches from k or v, which must be aligned and not paged. Keys that are not in use read as zeros.
  template <int kThreads>
  ANYATTN_DEVICE void fetch_kv(const Matrix& matrix, const Sequence& sequence, int kv_head, int first_key,
                               int first_column, int columns) {
    fetch<kThreads>(key_rows<T>(matrix, sequence, kv_head, columns).from(first_key, first_column),
                    rules::first_key_in_use(sequence.band) - first_key);
  }

  // Gives the `start` that was found for one of this warp's rows.
  template <int kThreads>
  ANYATTN_DEVICE static const T* start_of(int row, const T* start) {
    static_assert(kRows <= kThreads);
    return reinterpret_cast<const T*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(start), row / (kThreads / 32)));
  }

  // Fetches rows that lie anywhere. `start` is the address of the thread's row_to_find, or null for zeros.
  template <int kThreads>
  ANYATTN_DEVICE void gather(const T* any_address, int columns, const T* start) {
    constexpr int kThreadsInRow = 8;
    constexpr int kRowsAtOnce = kThreads / kThreadsInRow;
    static_assert(kRows % kRowsAtOnce == 0 && kColumns % (kThreadsInRow * kVector) == 0);
    const int row = lane_index() / kThreadsInRow * (kThreads / 32) + threadIdx.x / 32;
    const int column = threadIdx.x % kThreadsInRow * kVector;
    const T* starts[kRows / kRowsAtOnce];
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass)
      starts[pass] = start_of<kThreads>(row + pass * kRowsAtOnce, start);
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) {
      const int columns_left = starts[pass] == nullptr ? 0 : columns - column;
      const T* const source = (starts[pass] == nullptr ? any_address : starts[pass]) + column;
#pragma unroll
      for (int step = 0; step < kColumns; step += kThreadsInRow * kVector) {
        ptx::cp_async(address(row, column, pass * kRowsAtOnce, step), source + step, step < columns_left);
      }
    }
  }

  // Gathers rows with any alignment and strides. A warp takes a row, and each lane 4 bytes of it at a time.
  template <int kThreads>
  ANYATTN_DEVICE void gather_unaligned(const T* any_address, const UnalignedRows& layout, int columns, const T* found) {
    if constexpr (!kIsF32<T>) {
      if (!layout.in_words) return gather_halves<kThreads>(layout.column_stride, columns, found);
    }
    constexpr int kInWord = 4 / sizeof(T);
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < kRows; row += kThreads / 32) {
      const T* const start = start_of<kThreads>(row, found);
#pragma unroll 2
      for (int column = lane_index() * kInWord; column < kColumns; column += 32 * kInWord) {
        const int count = start == nullptr ? 0 : rules::clamped(columns - column, 0, kInWord);
        ptx::cp_async_word(word_address(row, column), count == 0 ? any_address : start + column * layout.column_stride,
                           count * sizeof(T));
      }
    }
  }

  ANYATTN_DEVICE uint32_t word_address(int row, int column) const {
    return address(row, column / kVector * kVector, 0, 0) + column % kVector * sizeof(T);
  }

  // cp.async moves no less than a word, so these go through registers, many at a time.
  template <int kThreads>
  ANYATTN_DEVICE void gather_halves(int64_t column_stride, int columns, const T* found) {
    constexpr int kWarps = kThreads / 32;
    constexpr int kWords = kColumns / 64;
    constexpr int kRowsAtOnce = std::min<int>(std::bit_floor(18U / std::max(kWords, 2)), kRows / kWarps);
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < kRows; row += kRowsAtOnce * kWarps) {
      uint16_t halves[kRowsAtOnce][kWords][2];
#pragma unroll
      for (int down = 0; down < kRowsAtOnce; ++down) {
        const auto* const start = reinterpret_cast<const uint16_t*>(start_of<kThreads>(row + down * kWarps, found));
        const int left = start == nullptr ? 0 : columns - 2 * lane_index();
        const uint16_t* source = start + 2 * lane_index() * column_stride;
#pragma unroll
        for (int word = 0; word < kWords; ++word, source += 64 * column_stride) {
          halves[down][word][0] = 64 * word < left ? __ldca(source) : 0;
          halves[down][word][1] = 64 * word + 1 < left ? __ldca(source + column_stride) : 0;
        }
      }
#pragma unroll
      for (int down = 0; down < kRowsAtOnce; ++down) {
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          ptx::store_shared(word_address(row + down * kWarps, 2 * lane_index() + 64 * word),
                            halves[down][word][0] | uint32_t{halves[down][word][1]} << 16U);
        }
      }
    }
  }

  // Gathers from k or v for forward. A constant `layout` of zeros leaves out the code for unaligned rows.
  template <int kThreads>
  ANYATTN_DEVICE void gather_kv(const Params& params, const Matrix& matrix, const KeyPlace& place, int kv_head,
                                int first_column, int columns, const UnalignedRows& layout) {
    const bool is_aligned = __builtin_expect(layout.columns == 0, 1);
    const T* const corner = static_cast<const T*>(matrix.data) + kv_head * matrix.head +
                            first_column * (is_aligned ? 1 : layout.column_stride);
    const T* const start = place.exists ? corner + rules::listed_page(place.page, params.pages.count) * matrix.batch +
                                              place.row * matrix.row
                                        : nullptr;
    if (is_aligned) {
      gather<kThreads>(corner, columns - first_column, start);
    } else {
      gather_unaligned<kThreads>(static_cast<const T*>(matrix.data), layout, layout.columns - first_column, start);
    }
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
  ptx::cp_async_wait_all();
  __syncthreads();
}

}  // namespace anyattn::cuda::sm80
