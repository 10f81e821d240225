// In forward, a block holds a tile of Q and iterates over the keys. V arrives during S = Q K^T, and the next K during
// the softmax and O += P V, so one buffer for each is enough.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm80/gemm.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/softmax.cuh"

namespace anyattn::cuda::sm80 {

// With Variant::chunked, Q and K pass through in chunks of kDim columns, and blockIdx.y picks a chunk of out.
template <class T, int kDim, int kQueries, int kKeys, Variant kVariant>
struct Forward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr bool kChunked = kVariant == Variant::chunked;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kWarpRows = kQueries / (kThreads / 32);
  static constexpr Tiling kTiling{format_of(T{}), kDim, kQueries, kKeys, kVariant};

  struct Shared {
    SharedTile<T, kQueries, kDim> q;
    SharedTile<T, kKeys, kDim> k, v;
  };

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    const WorkTile work = find_work_tile<Side::queries, kQueries>(params, schedule);
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    const int first_column = kChunked ? blockIdx.y * kDim : 0;
    const int warp_row = warp_index() * kWarpRows;
    const Rows<T> q = query_rows<T>(params.q, sequence, work.head, params.head_dim).from(work.first);
    Shared& shared = shared_storage<Shared>();
    const auto fetch_kv = [&](auto& to, const Matrix& matrix, int columns, int first_key, int column) {
      if constexpr (kGeneral) {
        to.template gather_kv<kThreads>(params, matrix, find_key<kThreads>(params, sequence, first_key), work.kv_head,
                                        column, columns,
                                        &matrix == &params.k ? params.unaligned_k : params.unaligned_v);
      } else {
        to.template fetch_kv<kThreads>(matrix, sequence, work.kv_head, first_key, column, columns);
      }
    };

    TileIterator<Side::keys, kKeys, kGeneral> tiles(sequence, {work.first, work.first + kQueries});
    VisibleTile tile = tiles.next(params, sequence, work.head);
    if (tile) {
      shared.q.template fetch<kThreads>(q);
      fetch_kv(shared.k, params.k, params.head_dim, tile.first, 0);
    }
    OnlineSoftmax<kWarpRows> softmax(score_unit<kGeneral>(params));
    Fragment<kWarpRows, kDim> o{};
    while (tile) {
      finish_fetches();
      fetch_kv(shared.v, params.v, params.value_dim, tile.first, first_column);
      Fragment<kWarpRows, kKeys> s{};
      for (int column = kDim;; column += kDim) {
        gemm<T>(s, rows_of(shared.q, warp_row), rows_of(shared.k));  // S += Q K^T
        finish_fetches();
        if (!kChunked || column >= params.head_dim) break;
        shared.q.template fetch<kThreads>(q.from(0, column));
        fetch_kv(shared.k, params.k, params.head_dim, tile.first, column);
        finish_fetches();
      }
      const Patch<T, Side::queries> patch{params, sequence, work.head, work.first + warp_row, tile.first, tile};
      tile = tiles.next(params, sequence, work.head);
      if (tile) {
        if (kChunked && params.head_dim > kDim) shared.q.template fetch<kThreads>(q);
        fetch_kv(shared.k, params.k, params.head_dim, tile.first, 0);
      }
      finish_scores<kGeneral>(s, patch);
      softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
      apply_dropout<kGeneral>(s, patch);
      gemm<T>(o, in_registers<T>(s), columns_of(shared.v));  // O += P V
    }
    softmax.template finish<T>(o, params, sequence, work.head, work.first + warp_row, first_column);
  }
};

}  // namespace anyattn::cuda::sm80
