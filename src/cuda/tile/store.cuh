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

// A quad writes the filler to kColumns of the first row of `to`.
template <int kColumns, class T>
ANYATTN_DEVICE void fill_row(const Rows<T>& to) {
  constexpr int kVector = 16 / sizeof(T);
#pragma unroll 1
  for (int column = lane_index() % 4 * kVector; column < min(to.columns, kColumns); column += 4 * kVector)
    *reinterpret_cast<uint4*>(to.data + column) = {to.filler, to.filler, to.filler, to.filler};
}

// Stores the lane's row r as the first row of row_of(r).
template <class Tile, class RowOf>
ANYATTN_DEVICE void store_each_row(const Tile& tile, const RowOf& row_of) {
  using T = std::remove_pointer_t<decltype(row_of(0).data)>;
  constexpr int kWholeColumns = Tile::kLaneColumns / 8 * 8;
  bool has_padding = false;
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    const Rows<T> to = row_of(r);
    const int columns = to.used > 0 ? to.columns : 0;
    has_padding |= to.used <= 0 && to.span > 0;
    if constexpr (kIsF32<T>) {
#pragma unroll
      for (int c = 0; c < Tile::kLaneColumns; c += 2) {
        if (column_step(c) < columns - lane_column())
          *reinterpret_cast<float2*>(to.data + lane_column() + column_step(c)) = {tile(r, c), tile(r, c + 1)};
      }
    } else {
      // Trading pairs within the quad gives each lane 16 contiguous bytes.
#pragma unroll
      for (int c = 0; c < kWholeColumns; c += 8) {
        uint32_t words[4];
#pragma unroll
        for (int n = 0; n < 4; ++n) words[n] = ptx::pack<T>(tile(r, c + 2 * n), tile(r, c + 2 * n + 1));
        transpose_in_quad(words);
        ptx::store_vector(to.data + 4 * lane_column() + column_step(c), words,
                          column_step(c) < columns - 4 * lane_column());
      }
#pragma unroll
      for (int c = kWholeColumns; c < Tile::kLaneColumns; c += 2) {
        if (column_step(c) < columns) {
          *reinterpret_cast<uint32_t*>(to.data + lane_column() + column_step(c)) =
              ptx::pack<T>(tile(r, c), tile(r, c + 1));
        }
      }
    }
  }
  if (__builtin_expect(__any_sync(kWholeWarp, has_padding), 0)) {
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
      if (const Rows<T> to = row_of(r); to.used <= 0 && to.span > 0) fill_row<Tile::kColumns>(to);
    }
    __syncwarp();
  }
}

template <class T, class Tile>
ANYATTN_DEVICE void store_rows(const Rows<T>& to, const Tile& tile) {
  store_each_row(tile, [&](int r) { return to.from(lane_row() + row_step(r)); });
}

// Calls store(Element{}) with the element type of a result that may be wanted in f32.
template <class T, class Store>
ANYATTN_DEVICE void with_result_type(bool in_f32, const Store& store) {
  if (!kIsF32<T> && in_f32) {
    store(F32{});
  } else {
    store(T{});
  }
}

// `row` and `column` place the fragment within the work tile's dk or dv.
template <class T, class Tile>
ANYATTN_DEVICE void store_key_gradient(const Params& params, const Matrix& matrix, int columns, const WorkTile& work,
                                       int row, int column, const Tile& tile) {
  const int head = work.head * params.query_splits.value + work.split;
  with_result_type<T>(params.f32_results, [&]<class Element>(Element) {
    store_rows(key_rows<Element>(matrix, work.sequence, head, columns).from(work.first + row, column), tile);
  });
}

template <class T, class Tile>
ANYATTN_DEVICE void store_query_gradient(const Params& params, const WorkTile& work, int row, int column,
                                         const Tile& tile) {
  const int head = work.head * params.key_splits.value + work.split;
  with_result_type<T>(params.key_splits.value > 1, [&]<class Element>(Element) {
    store_rows(query_rows<Element>(params.dq, work.sequence, head, params.head_dim).from(work.first + row, column),
               tile);
  });
}

}  // namespace anyattn::cuda
