// Backward in five products: a block keeps a tile of keys, sums dk and dv in registers over every query of every head
// in the group, and adds its part of dq to global memory. Scores are held with keys down.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/sm80/product.cuh"
#include "cuda/tile/dq_sums.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/walk.cuh"

namespace anyattn::cuda::sm80 {

// With Variant::streamed, all four operands pass through in chunks of kDim columns, and blockIdx.y picks a chunk of
// the gradients.
template <class T, int kDim, int kQueries, int kKeys, int kWarps, Variant kVariant>
struct Backward {
  static constexpr bool kGeneral = kVariant != Variant::plain;
  static constexpr bool kStreamed = kVariant == Variant::streamed;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 8 / kWarps;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kQueries, kKeys, kVariant};

  // Shares are 32 rows tall where that leaves them at least 16 wide: the squarer a share, the less it loads.
  template <int kRows, int kColumns>
  using Share = WarpShare<kRows, kColumns, kWarps, (kRows * kColumns >= kWarps * 32 * 16 ? kRows / 32 : kRows / 16)>;
  using ScoreShare = Share<kKeys, kQueries>;
  using KeyShare = Share<kKeys, kDim>;
  using QueryShare = Share<kQueries, kDim>;

  struct Shared {
    SharedTile<T, kKeys, kDim> k, v;
    SharedTile<T, kQueries, kDim> q, d_out;
    SharedTile<T, kKeys, kQueries> weights, gradients;
    SharedRowTerms<kQueries> terms;
  };

  const Params& params;
  const Work work;
  Shared& shared;
  const int warp;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule, const DqSums& sums) {
    const Work work = locate<Side::keys, kKeys>(params, schedule, blockIdx.x);
    if (!work.idle) Backward{params, work, shared_storage<Shared>(), warp_index()}.sum_gradients(sums);
  }

  ANYATTN_DEVICE void sum_gradients(const DqSums& sums) const {
    const Sequence& sequence = work.sequence;
    const KeyShare share(warp);
    typename KeyShare::Tile dk{};
    typename KeyShare::Tile dv{};
    if (!kStreamed) fetch_keys(0);
    for (int head = work.head * params.part_size; head < (work.head + 1) * params.part_size; ++head) {
      Walk<Side::queries, kQueries, kGeneral> walk(sequence, {work.first, work.first + kKeys});
      Step step = walk.next(params, sequence, head);
      if (step) fetch_queries(head, step.first, chunk_column(0));
      while (step) {
        share_score_gradients(head, step);
        multiply_add<T>(dv, paired_rows_of(shared.weights, share.row), columns_of(shared.d_out, share.column));
        multiply_add<T>(dk, paired_rows_of(shared.gradients, share.row), columns_of(shared.q, share.column));
        __syncthreads();
        const int first_query = step.first;
        step = walk.next(params, sequence, head);
        if (step) fetch_queries(head, step.first, chunk_column(0));
        if (sums.columns != 0) add_dq(sums, head, first_query);
      }
    }
    ptx::wait_for_copies();
    dk.scale(params.scale);
    if (kGeneral) dv.scale(params.dropout_sum_scale);
    store_key_gradient<T>(params, params.dk, params.head_dim, work, share.row, own_column() + share.column, dk);
    store_key_gradient<T>(params, params.dv, params.value_dim, work, share.row, own_column() + share.column, dv);
  }

  ANYATTN_DEVICE static int own_column() { return kStreamed ? blockIdx.y * kDim : 0; }

  // The block's own chunk comes last, so that it is still there for the gradients' products.
  ANYATTN_DEVICE static int chunk_column(int turn) {
    return kStreamed ? (blockIdx.y + 1 + turn) % gridDim.y * kDim : 0;
  }

  ANYATTN_DEVICE void fetch_keys(int column) const {
    const Sequence& sequence = work.sequence;
    shared.k.template fetch_keys<kThreads>(params.k, sequence, work.kv_head, work.first, column, params.head_dim);
    shared.v.template fetch_keys<kThreads>(params.v, sequence, work.kv_head, work.first, column, params.value_dim);
  }

  ANYATTN_DEVICE void fetch_queries(int head, int first, int column) const {
    const Sequence& sequence = work.sequence;
    shared.q.template fetch<kThreads>(query_rows<T>(params.q, sequence, head, params.head_dim).from(first, column));
    shared.d_out.template fetch<kThreads>(
        query_rows<T>(params.d_out, sequence, head, params.value_dim).from(first, column));
    shared.terms.fetch(params.row_terms, row_terms_index(params, sequence, head) + first, sequence.band.rows - first);
  }

  // Leaves the tile's weights and score gradients in shared memory.
  ANYATTN_DEVICE void share_score_gradients(int head, Step step) const {
    const ScoreShare share(warp);
    typename ScoreShare::Tile scores{};
    typename ScoreShare::Tile gradients{};
    for (int turn = 0; turn < (kStreamed ? static_cast<int>(gridDim.y) : 1); ++turn) {
      if (kStreamed) {
        __syncthreads();
        fetch_keys(chunk_column(turn));
        if (turn > 0) fetch_queries(head, step.first, chunk_column(turn));
      }
      finish_fetches();
      multiply_add<T>(scores, rows_of(shared.k, share.row), rows_of(shared.q, share.column));
      multiply_add<T>(gradients, rows_of(shared.v, share.row), rows_of(shared.d_out, share.column));
    }
    const Patch<T, Side::keys> patch{params, work.sequence, head, step.first + share.column, work.first + share.row,
                                     step};
    score_gradients<kGeneral>(scores, gradients, patch, shared.terms, share.column);
    drop_weights<kGeneral>(scores, patch);
    shared.weights.store(scores, share.row, share.column);
    shared.gradients.store(gradients, share.row, share.column);
    __syncthreads();
  }

  ANYATTN_DEVICE void add_dq(const DqSums& sums, int head, int first_query) const {
    const QueryShare share(warp);
    const int column = own_column() + share.column;
    if (column >= params.head_dim) return;
    typename QueryShare::Tile dq{};
    multiply_add<T>(dq, columns_of(shared.gradients, share.row), columns_of(shared.k, share.column));
    const int row = first_query + share.row;
#pragma unroll
    for (int block = 0; block < QueryShare::Tile::kRows / 16; ++block) {
      if (row + 16 * block >= work.sequence.band.rows) break;
      float* const corner = dq_sums_at(sums, params, work.sequence, head, row + 16 * block, column);
#pragma unroll
      for (int index = 0; index < QueryShare::Tile::kColumns / 2; ++index) {
        ptx::add_to_global(corner + sum_offset<SumOrder::by_register>(index), dq.blocks[block][index / 4][index % 4]);
      }
    }
  }
};

}  // namespace anyattn::cuda::sm80
