// In forward, a block holds a tile of Q and iterates over the keys. V arrives during S = Q K^T, and the next K during
// the softmax and O += P V, so one buffer for each is enough.
#pragma once

#include "cuda/sm80/gemm.cuh"
#include "cuda/sm80/instances.hpp"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/iterator.cuh"

namespace anyattn::cuda::sm80 {

// With Variant::chunked, Q and K pass through in chunks of kDim columns, and blockIdx.y picks a chunk of out.
template <class T, Config kConfig>
struct Forward : DependentLaunch {
  static constexpr int kDim = kConfig.dim, kQueries = kConfig.block_q, kKeys = kConfig.block_kv;
  static constexpr Variant kVariant = kConfig.variant;
  static constexpr bool kGeneral = kVariant >= Variant::general;
  static constexpr bool kChunked = kVariant == Variant::chunked;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr int kAcross = kConfig.warps_across;
  static constexpr int kWarpRows = kQueries / (kConfig.warps / kAcross), kWarpColumns = kDim / kAcross;
  static constexpr bool kPacksHeads = kConfig.packs_heads, kOnlyForTuring = kConfig.only_for_turing;
  static_assert(!kPacksHeads || (kWarpRows == 16 && !kChunked));
  static_assert(kAcross == 1 || !kChunked);
  static constexpr Tiling kTiling{format_of(T{}), kDim, kDim, kQueries, kKeys, kVariant, kChunked};

  using Scores = Fragment<kWarpRows, kKeys>;

  struct Shared {
    SharedTile<T, kQueries, kDim> q;
    SharedTile<T, kKeys, kDim> k, v;
    [[no_unique_address]] ScoreTerms<Scores, kConfig.warps, kAcross> terms;
  };

  ANYATTN_DEVICE static void run(const Params& params, const Schedule& schedule) {
    wait_for_lengths(params);
    const WorkTile work = find_work_tile<Side::queries, kConfig.gathers>(params, schedule);
    ptx::wait_for_earlier_kernels();
    if (work.idle) return;
    const Sequence& sequence = work.sequence;
    const int first_column = kChunked ? blockIdx.y * kDim : 0;
    const int warp = warp_index();
    const int warp_row = warp / kAcross * kWarpRows;
    // Warps that share their scores share the columns that exist.
    const int warp_columns = kAcross == 1 ? kWarpColumns : columns_for_each<kAcross>(params.value_dim);
    const int warp_column = warp % kAcross * warp_columns;
    const Rows<T> q = query_rows<T>(params.q, sequence, work.head, params.head_dim).from(work.first);
    const auto row_at = [&](int row) {
      return kPacksHeads ? packed_row(params, work, schedule.tile_size, row) : QueryRow{work.first + row, work.head};
    };
    const auto row_of = [&](const WorkTile&, int r) { return row_at(warp_row + lane_row() + row_step(r)); };
    Shared& shared = shared_storage<Shared>();
    const auto fetch_kv = [&](auto& to, const Matrix& matrix, int columns, int first_key, int column) {
      if constexpr (kConfig.gathers) {
        to.template gather_kv<kThreads>(params, matrix, find_key<kThreads>(params, sequence, first_key), work.kv_head,
                                        column, columns,
                                        &matrix == &params.k ? params.unaligned_k : params.unaligned_v);
      } else {
        to.template fetch_kv<kThreads>(matrix, sequence, work.kv_head, first_key, column, columns);
      }
    };

    TileIterator<Side::keys, kKeys, kGeneral> tiles(
        params, sequence, work.head,
        {work.first, work.first + (kPacksHeads ? static_cast<int>(schedule.tile_size.value) : kQueries)});
    tiles.keep_split(work.split, work.splits);
    VisibleTile tile = tiles.next(params, sequence, work.head);
    if (tile) {
      if constexpr (kPacksHeads) {
        shared.q.template fetch_each_row<kThreads>([&](int row) {
          return query_rows<T>(params.q, sequence, row_at(row).head, params.head_dim).from(row_at(row).query);
        });
      } else {
        shared.q.template fetch<kThreads>(q);
      }
      fetch_kv(shared.k, params.k, params.head_dim, tile.first, 0);
      fetch_kv(shared.v, params.v, params.value_dim, tile.first, first_column);
    }
    const Head head = head_of<kGeneral>(params, sequence, work.head);
    OnlineSoftmax<kWarpRows> softmax(score_unit<kVariant>(params));
    Fragment<kWarpRows, kWarpColumns> o{};
    for (bool is_first = true; tile; is_first = false) {
      const auto patch = [&] {
        const Patch<T, Side::queries> unpacked{params, sequence, head, work.first + warp_row, tile.first, tile};
        if constexpr (kPacksHeads) {
          return PackedPatch<T>{unpacked, {row_of(work, 0).query, row_of(work, 1).query}};
        } else {
          return unpacked;
        }
      }();
      const auto mask = read_mask<Scores>(patch);
      finish_fetches();
      if (!is_first) fetch_kv(shared.v, params.v, params.value_dim, tile.first, first_column);
      Scores s{};
      for (int column = kDim;; column += kDim) {
        // S += Q K^T
        score_gemm<T, kAcross>(s, rows_of(shared.q, warp_row), rows_of(shared.k), params.head_dim - (column - kDim),
                               warp);
        shared.terms.put(s, warp);
        finish_fetches();
        if (!kChunked || column >= params.head_dim) break;
        shared.q.template fetch<kThreads>(q.from(0, column));
        fetch_kv(shared.k, params.k, params.head_dim, tile.first, column);
        finish_fetches();
      }
      tile = tiles.next(params, sequence, work.head);
      if (tile) {
        if (kChunked && params.head_dim > kDim) shared.q.template fetch<kThreads>(q);
        fetch_kv(shared.k, params.k, params.head_dim, tile.first, 0);
      }
      shared.terms.add_up(s, warp);
      finish_scores<kVariant>(s, patch, mask);
      softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
      apply_dropout<kVariant>(s, patch);
      column_gemm<T, kAcross>(o, in_registers<T>(s), columns_of(shared.v, warp_column), warp_columns);  // O += P V
    }
    const int first = first_column + warp_column;
    const int end = kAcross == 1 ? params.value_dim : min(first + warp_columns, params.value_dim);
    finish_forward<T>(softmax, o, params, work, {first, end}, row_of);
  }
};

}  // namespace anyattn::cuda::sm80
