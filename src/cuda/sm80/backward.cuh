// Backward takes five GEMMs, numbered as in sm90/backward.cuh. A block holds a tile of K and V, sums dK and dV in
// registers over every query of every head in its GQA group, and adds its part of dQ to global memory. It holds S, P
// and dS transposed, with keys as rows.
#pragma once

#include "cuda/sm80/gemm.cuh"
#include "cuda/sm80/instances.hpp"
#include "cuda/tile/dq_accum.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/score_gradients.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm80 {

// Adds a fragment of 16 rows to the accumulator, of which the lane has `rows_left` from its first. From Hopper on there
// are atomics for vectors.
template <int kBlocks>
ANYATTN_DEVICE void add_to_dq_accum(float* corner, const float (&blocks)[kBlocks][4], int rows_left, int columns) {
  if (rows_left <= 0) return;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block % 2 == 0 && 8 * block >= columns) break;
    const float (&four)[4] = blocks[block];
#if __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float4*>(corner + accum_offset<AccumOrder::by_lane>(4 * block)),
              {four[0], four[1], four[2], four[3]});
#else
#pragma unroll
    for (int n = 0; n < 4; ++n)
      ptx::add_to_global(corner + accum_offset<AccumOrder::by_register>(4 * block + n), four[n],
                         row_step(n / 2) < rows_left);
#endif
  }
}

// With Variant::chunked, all four operands pass through in chunks of kDim columns, and blockIdx.y picks a chunk of
// the gradients.
template <class T, Config kConfig>
struct Backward : DependentLaunch {
  static constexpr int kDim = kConfig.dim, kQueries = kConfig.block_q, kKeys = kConfig.block_kv, kWarps = kConfig.warps;
  static constexpr Variant kVariant = kConfig.variant;
  static constexpr bool kGeneral = kVariant >= Variant::general;
  static constexpr bool kChunked = kVariant == Variant::chunked, kOnlyForTuring = kConfig.only_for_turing;
  static constexpr int kAcross = kConfig.warps_across;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr Tiling kTiling{format_of(T{}), kDim, kDim, kQueries, kKeys, kVariant, kChunked};

  // A warp's tile is 32 rows tall where that leaves it at least 16 wide, since a squarer tile loads less.
  template <int kRows, int kColumns, int kTiles = kWarps>
  using Region = WarpTile<kRows, kColumns, kTiles,
                          (kRows >= 32 && kRows * kColumns >= kTiles * 32 * 16 ? kRows / 32 : kRows / 16)>;
  using ScoreRegion = Region<kKeys, kQueries, kWarps / kAcross>;
  using KeyRegion = Region<kKeys, kDim>;
  using QueryRegion = Region<kQueries, kDim>;

  struct Shared {
    SharedTile<T, kKeys, kDim> k, v;
    SharedTile<T, kQueries, kDim> q, d_out;
    SharedTile<T, kKeys, kQueries> p, ds;
    SharedRowStats<kQueries> stats;
    ScoreTerms<typename ScoreRegion::Tile, kWarps, kAcross> terms[2];
  };

  const Params& params;
  const WorkTile work;
  Shared& shared;
  const int warp;

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule, const DqAccum& dq_accum) {
    wait_for_lengths(params);
    const WorkTile work = find_work_tile<Side::keys>(params, schedule);
    ptx::wait_for_earlier_kernels();
    if (!work.idle) Backward{{}, params, work, shared_storage<Shared>(), warp_index()}.sum_gradients(dq_accum);
  }

  ANYATTN_DEVICE void sum_gradients(const DqAccum& dq_accum) const {
    const Sequence& sequence = work.sequence;
    const KeyRegion region(warp);
    // From opposite ends, the two GEMMs leave different warps idle.
    const Columns of_dk = columns_of_warp<KeyRegion>(warp, params.head_dim);
    const Columns of_dv = columns_of_warp<KeyRegion>(kAcross > 1 ? kWarps - 1 - warp : warp, params.value_dim);
    typename KeyRegion::Tile dk{};
    typename KeyRegion::Tile dv{};
    if (!kChunked) fetch_kv(0);
    for (int head = work.head * params.part_size; head < (work.head + 1) * params.part_size; ++head) {
      TileIterator<Side::queries, kQueries, kGeneral> tiles(params, sequence, head, {work.first, work.first + kKeys});
      tiles.keep_split(work.split, params.query_splits);
      VisibleTile tile = tiles.next(params, sequence, head);
      if (tile) fetch_queries(head, tile.first, chunk_column(0));
      while (tile) {
        store_p_and_ds(head, tile);
        // GEMM 3 is dV += P^T dO, and GEMM 4 is dK += dS^T Q.
        if (is_wanted(of_dv))
          column_gemm<T, kAcross>(dv, paired_rows_of(shared.p, region.row), columns_of(shared.d_out, of_dv.first),
                                  of_dv.count);
        if (is_wanted(of_dk))
          column_gemm<T, kAcross>(dk, paired_rows_of(shared.ds, region.row), columns_of(shared.q, of_dk.first),
                                  of_dk.count);
        __syncthreads();
        const int first_query = tile.first;
        tile = tiles.next(params, sequence, head);
        if (tile) fetch_queries(head, tile.first, chunk_column(0));
        if (dq_accum.sum != DqSum::none) add_dq(dq_accum, head, first_query);
      }
    }
    ptx::cp_async_wait_all();
    dk.scale(params.scale);
    if (kGeneral) dv.scale(params.dropout_accum_scale);
    store_key_gradient<T>(params, params.dk, of_dk.end, work, region.row, block_column() + of_dk.first, dk);
    store_key_gradient<T>(params, params.dv, of_dv.end, work, region.row, block_column() + of_dv.first, dv);
  }

  ANYATTN_DEVICE static int block_column() { return kChunked ? blockIdx.y * kDim : 0; }

  // A warp computes `count` of a gradient's columns from `first` of the block's, and keeps those before `end`.
  struct Columns {
    int first, count, end;
  };

  // The warps of a wide kernel lie side by side, and share the columns that exist.
  template <class Tiles>
  ANYATTN_DEVICE static Columns columns_of_warp(int index, int dim) {
    if constexpr (kAcross == 1) {
      return {Tiles(index).column, Tiles::Tile::kColumns, dim};
    } else {
      static_assert(Tiles::Tile::kColumns * kWarps == kDim);
      const int count = columns_for_each<kWarps>(dim);
      return {index * count, count, min(index * count + count, dim)};
    }
  }

  // In f32 a test for padding repays itself.
  ANYATTN_DEVICE static bool is_wanted(const Columns& own) {
    return !kIsF32<T> || block_column() + own.first < own.end;
  }

  // The block's own chunk comes last, so that it is still there for the GEMMs of the gradients.
  ANYATTN_DEVICE static int chunk_column(int turn) { return kChunked ? (blockIdx.y + 1 + turn) % gridDim.y * kDim : 0; }

  ANYATTN_DEVICE void fetch_kv(int column) const {
    const Sequence& sequence = work.sequence;
    shared.k.template fetch_kv<kThreads>(params.k, sequence, work.kv_head, work.first, column, params.head_dim);
    shared.v.template fetch_kv<kThreads>(params.v, sequence, work.kv_head, work.first, column, params.value_dim);
  }

  ANYATTN_DEVICE void fetch_queries(int head, int first, int column) const {
    const Sequence& sequence = work.sequence;
    shared.q.template fetch<kThreads>(query_rows<T>(params.q, sequence, head, params.head_dim).from(first, column));
    shared.d_out.template fetch<kThreads>(
        query_rows<T>(params.d_out, sequence, head, params.value_dim).from(first, column));
    shared.stats.fetch(params.row_stats, row_stats_index(params, sequence, head) + first, sequence.band.rows - first);
  }

  // Leaves the tile's P^T and dS^T in shared memory.
  ANYATTN_DEVICE void store_p_and_ds(int head, VisibleTile tile) const {
    const ScoreRegion region(warp / kAcross);
    const Patch<T, Side::keys> patch{params,
                                     work.sequence,
                                     head_of<kGeneral>(params, work.sequence, head),
                                     work.first + region.row,
                                     tile.first + region.column,
                                     tile};
    const auto mask = read_mask<typename ScoreRegion::Tile>(patch);
    typename ScoreRegion::Tile s{};
    typename ScoreRegion::Tile ds{};
    for (int turn = 0; turn < (kChunked ? static_cast<int>(gridDim.y) : 1); ++turn) {
      if (kChunked) {
        __syncthreads();
        fetch_kv(chunk_column(turn));
        if (turn > 0) fetch_queries(head, tile.first, chunk_column(turn));
      }
      finish_fetches();
      // GEMM 1 is S = Q K^T, and GEMM 2 is dP = dO V^T. Their results become P and dS in place.
      const int column = chunk_column(turn);
      score_gemm<T, kAcross>(s, rows_of(shared.k, region.row), rows_of(shared.q, region.column),
                             params.head_dim - column, warp);
      score_gemm<T, kAcross>(ds, rows_of(shared.v, region.row), rows_of(shared.d_out, region.column),
                             params.value_dim - column, warp);
    }
    shared.terms[0].put(s, warp);
    shared.terms[1].put(ds, warp);
    if (kAcross > 1) __syncthreads();
    if (warp % kAcross == 0) {
      shared.terms[0].add_up(s, warp);
      shared.terms[1].add_up(ds, warp);
      score_gradients<kVariant>(s, ds, patch, mask, shared.stats, region.column);
      if (kGeneral && params.adds_dbias && block_column() == 0) add_dbias(ds, patch);
      if (kGeneral && block_column() == 0) add_relative_gradient(ds, patch);
      shared.p.store(s, region.row, region.column);
      shared.ds.store(ds, region.row, region.column);
    }
    __syncthreads();
  }

  ANYATTN_DEVICE void add_dbias(const typename ScoreRegion::Tile& ds, const Patch<T, Side::keys>& patch) const {
    ScoreOperand<float, Patch<T, Side::keys>>{params.dbias, patch}.template each<typename ScoreRegion::Tile>(
        [&](int r, int c, const float* element, bool exists) {
          ptx::add_to_global(const_cast<float*>(element), ds(r, c),
                             exists && ds(r, c) != 0 && patch.down(r) < params.kv_len);
        });
  }

  // GEMM 5 is dQ += dS K, which atomics add to global memory unless the block holds all the keys.
  ANYATTN_DEVICE void add_dq(const DqAccum& dq_accum, int head, int first_query) const {
    const QueryRegion region(warp);
    const Columns own = columns_of_warp<QueryRegion>(warp, params.head_dim);
    const int column = block_column() + own.first;
    if (column >= params.head_dim) return;
    typename QueryRegion::Tile dq{};
    column_gemm<T, kAcross>(dq, columns_of(shared.ds, region.row), columns_of(shared.k, own.first), own.count);
    const int row = first_query + region.row;
    if (dq_accum.sum == DqSum::direct) {
      dq.scale(params.scale);
      return store_rows(query_rows<T>(params.dq, work.sequence, head, own.end).from(row, column), dq);
    }
#pragma unroll
    for (int block = 0; block < QueryRegion::Tile::kRows / 16; ++block) {
      if (row + 16 * block >= work.sequence.band.rows) break;
      float* const corner = dq_accum_at(dq_accum, params, work.sequence, head, row + 16 * block, column);
      const int rows_left = work.sequence.band.rows - row - 16 * block - lane_row();
      add_to_dq_accum(corner, dq.blocks[block], rows_left, own.end - column);
    }
  }
};

}  // namespace anyattn::cuda::sm80
