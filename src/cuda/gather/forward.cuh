// This forward pass gathers each row of k and v where it lies, in any format. A block holds packed GQA rows of Q, 16 to
// a warp. The next K arrives during the softmax and O += P V, and the next V during S = Q K^T. In decode a block is one
// warp, and many share a multiprocessor, so that each hides the others' loads and none waits at a barrier.
#pragma once

#include "cuda/gather/keyed_scores.cuh"
#include "cuda/gather/stored_tile.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/key_finder.cuh"
#include "cuda/tile/scales.cuh"

namespace anyattn::cuda::gather {

// This is one row of the tuning table. If the values are wider than `dim`, blockIdx.y picks a slice of them.
struct Config {
  int dim;
  int warps = 1;
  int blocks_per_sm;
};

template <class T, Config kConfig>
struct Forward : DependentLaunch {
  static constexpr int kValueDim = kConfig.dim, kQueries = 16 * kConfig.warps, kKeys = kIsF32<T> ? 16 : 32;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr Tiling kTiling{Format::f32, kValueDim, kValueDim, kQueries, kKeys, Variant::chunked, true, true};

  using Tile = StoredTile<T, kKeys, kThreads>;

  ANYATTN_DEVICE static void run(const Params& params, const Arguments& arguments) {
    const Divisor& tile_queries = arguments.schedule.tile_size;
    wait_for_lengths(params);
    WorkTile work = find_work_tile<Side::queries, true>(params, arguments.schedule);
    ptx::wait_for_earlier_kernels();
    if (work.idle) return;
    const int warp_row = kConfig.warps == 1 ? 0 : 16 * warp_index();
    const auto row_of = [&](const WorkTile& own, int r) {
      return packed_row(params, own, tile_queries, warp_row + lane_row() + row_step(r));
    };
    const int first_column = blockIdx.y * kValueDim;
    Tile k(arguments.k, 0, 0, arguments.k.columns);
    Tile v(arguments.v, blockIdx.y, first_column, min(arguments.v.columns - first_column, kValueDim));
    KeyFinder<kKeys> finder(params, arguments.indices, work, tile_queries.value);
    VisibleTile next = finder.next();
    FoundKey found{};
    const auto find = [&] {
      if (next) found = finder.find(next, lane_index() % kKeys);
    };
    const auto fetch = [&](Tile& to, const StoredRows& rows) {
      if (next) to.fetch(found.row_in<uint8_t>(params, rows.matrix, work.kv_head));
      ptx::cp_async_commit();
    };
    find();
    if (next) fetch_queries(params, arguments, work);

    const bool bad_page = finds_bad_page(params, work, threadIdx.x, kThreads);
    const float scale = scale_of_products(params, arguments.scales, work);
    const QueryRow rows[2] = {row_of(work, 0), row_of(work, 1)};
    const bool has_rows = packed_row(params, work, tile_queries, warp_row).query < work.sequence.band.rows;
    const uint32_t q = ptx::shared_address(&shared_storage<uint8_t>()) +
                       (warp_row + lane_index() % 16) * arguments.q_pitch + lane_index() / 16 * 16;
    OnlineSoftmax<16> softmax(1);
    Fragment<16, kValueDim> o{};
    // The first round only fetches.
    for (VisibleTile tile{-1}; next; tile = next) {
      const KeyedPatch<T> patch{params, work.sequence, rows, found.key};
      if (tile) {
        next = finder.next();
        find();
      }
      const bool computes = tile && (kConfig.warps == 1 || has_rows);
      Fragment<16, kKeys> s{};
      wait_for_tile();
      if (computes) k.add_scores(s, q);  // S = Q K^T
      synchronise();
      fetch(k, arguments.k);
      if (computes) {
        scale_scores<T>(s, params, {scale, scale});
        apply_operands(s, patch);
        if (__builtin_expect(tile.masked, 0)) hide_by_pieces(s, patch);
        if (__builtin_expect(tile.edge || finder.is_listed(), 0)) hide_outside_band(s, patch);
        softmax.update(s, [&](const auto& corrections) { o.scale_rows(corrections); });
        apply_dropout(s, patch);
      }
      wait_for_tile();
      if (computes) v.add_values(o, s);  // O += P V
      synchronise();
      fetch(v, arguments.v);
    }
    if (__syncthreads_or(bad_page) != 0) work.sequence.filler = kNanBits;
    o = Tile::unshuffle(o);
    o.scale(scale_of_values(params, arguments.scales, work));
    finish_forward<T>(softmax, o, params, work, {first_column, params.value_dim}, row_of);
  }

  ANYATTN_DEVICE static void synchronise() {
    if constexpr (kConfig.warps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  ANYATTN_DEVICE static void wait_for_tile() {
    ptx::cp_async_wait<1>();
    synchronise();
  }

  // Two threads take a row.
  ANYATTN_DEVICE static void fetch_queries(const Params& params, const Arguments& arguments, const WorkTile& work) {
    constexpr int kVector = kChunkBytes / sizeof(T);
    const QueryRow row = packed_row(params, work, arguments.schedule.tile_size, threadIdx.x / 2);
    const Rows<T> from = query_rows<T>(params.q, work.sequence, row.head, params.head_dim).from(row.query);
    uint8_t* const to = &shared_storage<uint8_t>() + threadIdx.x / 2 * arguments.q_pitch;
#pragma unroll 1
    for (int chunk = threadIdx.x % 2; chunk < arguments.q_pitch / kChunkBytes - 1; chunk += 2) {
      ptx::cp_async(ptx::shared_address(to + chunk * kChunkBytes), from.data + chunk * kVector,
                    from.used > 0 && chunk * kVector < from.columns);
    }
  }
};

}  // namespace anyattn::cuda::gather
