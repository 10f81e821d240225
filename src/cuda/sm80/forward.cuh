// Forward: a block keeps a tile of queries and walks along the keys. V arrives during Q K^T, and the next K during
// the softmax and P V, so one buffer for each is enough.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm80/product.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/walk.cuh"

namespace anyattn::cuda::sm80 {

// With Variant::streamed, Q and K pass through in chunks of kDim columns, and blockIdx.y picks a chunk of out.
template <class T, int kDim, int kQueries, int kKeys, Variant kVariant>
struct Forward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr bool kStreamed = kVariant == Variant::streamed;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kWarpRows = kQueries / (kThreads / 32);
  static constexpr Tiling kTiling{format_of(T{}), kDim, kQueries, kKeys, kVariant};

  struct Shared {
    SharedTile<T, kQueries, kDim> q;
    SharedTile<T, kKeys, kDim> k, v;
  };

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    const Work work = locate<Side::queries, kQueries>(params, schedule, blockIdx.x);
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    const int first_column = kStreamed ? blockIdx.y * kDim : 0;
    const int warp_row = warp_index() * kWarpRows;
    const Rows<T> q = query_rows<T>(params.q, sequence, work.head, params.head_dim).from(work.first);
    Shared& shared = shared_storage<Shared>();
    const auto fetch_keys = [&](auto& tile, const Matrix& matrix, int columns, int first_key, int column) {
      if constexpr (kGeneral) {
        tile.template gather_keys<kThreads>(params, matrix, sequence, work.kv_head, first_key, column, columns,
                                            &matrix == &params.k ? params.unaligned_k : params.unaligned_v);
      } else {
        tile.template fetch_keys<kThreads>(matrix, sequence, work.kv_head, first_key, column, columns);
      }
    };

    Walk<Side::keys, kKeys, kGeneral> walk(sequence, {work.first, work.first + kQueries});
    Step step = walk.next(params, sequence, work.head);
    if (step) {
      shared.q.template fetch<kThreads>(q);
      fetch_keys(shared.k, params.k, params.head_dim, step.first, 0);
    }
    Softmax<kWarpRows> softmax(score_unit<kGeneral>(params));
    Fragment<kWarpRows, kDim> out{};
    while (step) {
      finish_fetches();
      fetch_keys(shared.v, params.v, params.value_dim, step.first, first_column);
      Fragment<kWarpRows, kKeys> scores{};
      for (int column = kDim;; column += kDim) {
        multiply_add<T>(scores, rows_of(shared.q, warp_row), rows_of(shared.k));
        finish_fetches();
        if (!kStreamed || column >= params.head_dim) break;
        shared.q.template fetch<kThreads>(q.from(0, column));
        fetch_keys(shared.k, params.k, params.head_dim, step.first, column);
        finish_fetches();
      }
      const Patch<T, Side::queries> patch{params, sequence, work.head, work.first + warp_row, step.first, step};
      step = walk.next(params, sequence, work.head);
      if (step) {
        if (kStreamed && params.head_dim > kDim) shared.q.template fetch<kThreads>(q);
        fetch_keys(shared.k, params.k, params.head_dim, step.first, 0);
      }
      finish_scores<kGeneral>(scores, patch);
      softmax.weigh(scores, [&](const auto& corrections) { out.scale_rows(corrections); });
      drop_weights<kGeneral>(scores, patch);
      multiply_add<T>(out, in_registers<T>(scores), columns_of(shared.v));
    }
    softmax.template finish<T>(out, params, sequence, work.head, work.first + warp_row, first_column);
  }
};

}  // namespace anyattn::cuda::sm80
