// Rows whose lse is coarse have their P summed again here, to find the RowShifts that renormalise them.
#pragma once

#include "cuda/passes/passes.hpp"
#include "cuda/sm80/gemm.cuh"
#include "cuda/tile/scheduler.cuh"
#include "cuda/tile/scores.cuh"

namespace anyattn::cuda {

// A block takes kRowPassTile rows. Few calls need it, so it keeps its tiles small and leaves its kernel's occupancy
// high.
template <class T, int kThreads>
struct RowShifts {
  static constexpr int kDim = 128 / sizeof(T);
  static constexpr int kKeys = 32;
  using Region = sm80::WarpTile<kRowPassTile, kKeys, kThreads / 32, kRowPassTile / 16>;

  struct Shared {
    sm80::SharedTile<T, kRowPassTile, kDim> q;
    sm80::SharedTile<T, kKeys, kDim> k;
    float sums[kKeys / Region::Tile::kColumns][kRowPassTile];
  };

  const Params& params;
  const WorkTile& work;

  ANYATTN_DEVICE float lse_of(int row) const {
    const Sequence& sequence = work.sequence;
    return row < sequence.band.rows
               ? element<float>(params.lse, sequence.batch_index, work.head, sequence.q_begin + row)
               : 0;
  }

  // Computes S = Q K^T for the warp's part of one tile, in chunks of the head dim.
  ANYATTN_DEVICE typename Region::Tile qk(Shared& shared, const Region& region, int first_key) const {
    typename Region::Tile tile{};
    for (int column = 0; column < params.head_dim; column += kDim) {
      __syncthreads();
      shared.q.template fetch<kThreads>(
          query_rows<T>(params.q, work.sequence, work.head, params.head_dim).from(work.first, column));
      shared.k.template fetch_kv<kThreads>(params.k, work.sequence, work.kv_head, first_key, column, params.head_dim);
      sm80::finish_fetches();
      sm80::gemm<T>(tile, rows_of(shared.q, region.row), rows_of(shared.k, region.column));
    }
    return tile;
  }

  // Leaves in shared memory each warp's part of each row's sum of exp(S - lse).
  ANYATTN_DEVICE void sum_probabilities(Shared& shared) const {
    const Region region(warp_index());
    const int first_row = work.first + region.row;
    const float lses[2] = {lse_of(first_row + lane_row()), lse_of(first_row + lane_row() + row_step(1))};
    float sums[2] = {};
    TileIterator<Side::keys, kKeys, true> tiles(params, work.sequence, work.head,
                                                {work.first, work.first + kRowPassTile});
    while (const VisibleTile tile = tiles.next(params, work.sequence, work.head)) {
      auto s = qk(shared, region, tile.first);
      finish_scores<Variant::general>(
          s, Patch<T, Side::queries>{params, work.sequence, head_of(params, work.sequence, work.head), first_row,
                                     tile.first + region.column, tile});
      s.each([&](float& score, int r, int) { sums[r] += probability_of(score, lses[r]); });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = lanes_sum<4>(sums[r]);
      if (lane_column() == 0)
        shared.sums[region.column / Region::Tile::kColumns][region.row + lane_row() + row_step(r)] = sum;
    }
    __syncthreads();
  }

  // The whole block calls this, and says whether any of its rows has a coarse lse.
  ANYATTN_DEVICE void write(bool any_coarse) const {
    __shared__ Shared shared;
    if (__builtin_expect(any_coarse, 0)) sum_probabilities(shared);
    const int row = work.first + threadIdx.x;
    if (threadIdx.x >= kRowPassTile || row >= work.sequence.band.rows) return;
    const int64_t index = row_stats_index(params, work.sequence, work.head) + row;
    RowShift shift{};
    if (const float lse = any_coarse ? lse_of(row) : 0; rules::is_coarse_lse(lse)) {
      float sum = params.sinks.data == nullptr ? 0 : probability_of(element<float>(params.sinks, 0, work.head), lse);
      for (const auto& part : shared.sums) sum += part[threadIdx.x];
      const float log_sum = logf(sum);
      shift = {lse, rules::is_sum_of_whole_row(log_sum, lse) ? log_sum : 0};
      params.row_stats.lse[index] = -0.0F;
      if (StatsRecord* const records = params.row_stats.records) {
        records[index].lse[0] = 0;
        records[index].lse[1] = StatsRecord::kShifted;
      }
    }
    params.row_stats.shifts[index] = shift;
  }
};

}  // namespace anyattn::cuda
