// These functions write a fragment to global memory straight from registers.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda {

// Lane n of a quad ends with every lane's word n.
ANYATTN_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if ((index & distance) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? words[index] : words[index + distance], distance);
      words[index] = upper ? received : words[index];
      words[index + distance] = upper ? words[index + distance] : received;
    }
  }
}

template <class T, int kRows, int kColumns>
ANYATTN_DEVICE void store_rows(const Rows<T>& to, const Fragment<kRows, kColumns>& tile) {
#pragma unroll
  for (int r = 0; r < kRows / 8; ++r) {
    const int row = lane_row() + row_step(r);
    const bool used = row < to.used;
    T* const start = to.data + row * to.stride;
    if constexpr (kIsF32<T>) {
#pragma unroll
      for (int c = 0; c < kColumns / 4; c += 2) {
        const int column = lane_column() + column_step(c);
        const float filler = __uint_as_float(to.filler);
        const float2 pair{used ? tile(r, c) : filler, used ? tile(r, c + 1) : filler};
        if (row < to.span && column < to.columns) *reinterpret_cast<float2*>(start + column) = pair;
      }
    } else {
      // Trading pairs within the quad gives each lane 16 contiguous bytes.
      static_assert(kColumns % 32 == 0);
#pragma unroll
      for (int c = 0; c < kColumns / 4; c += 8) {
        uint32_t words[4];
#pragma unroll
        for (int n = 0; n < 4; ++n)
          words[n] = used ? ptx::pack<T>(tile(r, c + 2 * n), tile(r, c + 2 * n + 1)) : to.filler;
        transpose_in_quad(words);
        const int column = 4 * lane_column() + column_step(c);
        if (row < to.span && column < to.columns) {
          *reinterpret_cast<uint4*>(start + column) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }
}

// Stores out, dk or dv, which may be wanted in f32. rows_as(Element{}) says where the tile goes.
template <class T, class Tile, class RowsAs>
ANYATTN_DEVICE void store_result(const Params& params, const Tile& tile, const RowsAs& rows_as) {
  if (!kIsF32<T> && params.f32_results) {
    store_rows(rows_as(F32{}), tile);
  } else {
    store_rows(rows_as(T{}), tile);
  }
}

template <class T, class Tile>
ANYATTN_DEVICE void store_key_gradient(const Params& params, const Matrix& matrix, int columns, const WorkTile& work,
                                       int row, int column, const Tile& tile) {
  store_result<T>(params, tile, [&]<class Element>(Element) {
    return key_rows<Element>(matrix, work.sequence, work.head, columns).from(work.first + row, column);
  });
}

}  // namespace anyattn::cuda
