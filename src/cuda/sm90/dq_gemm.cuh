// This is GEMM 5 of backward, dQ += dS K. It sums over the keys of both consumers, so they put their rows of dS^T
// together in shared memory. Each then computes half of the tile's dQ; or, where that has no halves of 64 rows and
// whole panels, they take whole tiles in turn. The GEMM lags one tile behind, so that neither consumer waits for the
// other.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/dq_accum.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda::sm90 {

// A DqTarget says where a tile of queries adds its dQ.
struct alignas(8) DqTarget {
  unsigned first_block;  // This counts blocks of 16 rows, in RowStats' order.
  int rows;

  ANYATTN_DEVICE DqTarget read_as_warp() const {
    const int2 words = ptx::load_in_first_lane<int2>(this);
    return {static_cast<unsigned>(warp_uniform(words.x)), warp_uniform(words.y)};
  }
};

// Each function takes the stage count of the tile of queries that it works on.
template <class T, int kDim, int kQueries, int kKeys, DqSum kSum>
struct DqGemm {
  static constexpr bool kHalvesDown = kQueries == 2 * kWarpgroupRows;
  static constexpr bool kHalvesAcross = !kHalvesDown && kDim == 2 * kPanelColumns;
  static constexpr bool kInTurn = !kHalvesDown && !kHalvesAcross;
  static constexpr int kColumns = kHalvesAcross ? kDim / 2 : kDim;
  static constexpr int kReadingWarps = kInTurn ? 4 : 8;

  using Term = Fragment<16, kColumns>;

  struct Tiles {
    SharedTile<T, kKeys, kQueries> ds[2];
  };

  // TMA reads each warp's term from here.
  struct alignas(128) Terms {
    float4 of_warp[8][kSum == DqSum::direct ? 1 : 16 * kColumns / 4];
  };

  Tiles& tiles;
  Terms& terms;
  Pipeline<2>& pipeline;
  Pipeline<1>* term_pipelines;  // In an ordered sum, each consumer has one to its writer warp.
  int warp;

  ANYATTN_DEVICE bool takes(unsigned count) const { return !kInTurn || count % 2 == warp / 4; }

  ANYATTN_DEVICE void store_ds(unsigned count, const RegisterOperand<T, kQueries>& ds) const {
    pipeline.acquire(count);
    tiles.ds[pipeline.stage(count)].store(ds, 16 * warp);
  }

  // This waits for the stores of store_ds(), so it is best called a while later.
  ANYATTN_DEVICE void publish_ds(unsigned count) const {
    ptx::fence_async();
    pipeline.full[pipeline.stage(count)].arrive_as_warp();
  }

  ANYATTN_DEVICE void start(Term& dq, unsigned count, const SharedTile<T, kKeys, kDim>& k) const {
    start_gemm<T>(dq, columns_of(tiles.ds[pipeline.wait(count)], half_down()), columns_of(k, half_across()));
  }

  // Begins to add the result of a finished GEMM to global memory.
  ANYATTN_DEVICE void accumulate(const Term& dq, unsigned count, const DqAccum& accum, DqTarget target) const {
    pipeline.release(count);
    ptx::tma_wait_for_reads();
    __syncwarp();
    store_term(dq);
    add_term(accum, target);
  }

  // In an ordered sum, a tile of keys adds each term after the next tile of keys, which the scheduler has handed out
  // earlier. Waiting for that would stall a consumer, so it hands its terms to a writer warp.
  ANYATTN_DEVICE void hand_to_writer(const Term& dq, unsigned count) const {
    static_assert(!kInTurn);
    pipeline.release(count);
    ptx::Barrier& full = term_pipelines[warp / 4].acquire(count);
    store_term(dq);
    __syncwarp();
    full.arrive_as_warp();
  }

  // The writer calls this for each work tile, in the place of its consumer's first warp. It advances `count`. A flag
  // holds the end of the tile of keys that has added its term last.
  ANYATTN_DEVICE void add_in_order(const Params& params, const WorkTile& work, const DqAccum& accum,
                                   unsigned& count) const {
    Pipeline<1>& from_consumer = term_pipelines[warp / 4];
    const int end = warp_uniform(work.first + kKeys);
    const rules::Range rows_of_next = rules::rows_of_any_key(work.sequence.band, {end, end + kKeys});
    const int first_shared_row =
        warp_uniform(rows_of_next.lo < rows_of_next.hi ? rows_of_next.lo : rules::kPositionLimit);
    for_each_tile<Side::queries, kQueries, false>(params, work, kKeys, [&](const TileInfo& info, bool, int) {
      const int64_t first_stat = row_stats_index(params, work.sequence, info.q_head) + info.first;
      DqTarget target{static_cast<unsigned>(warp_uniform(first_stat / 16)),
                      warp_uniform(work.sequence.band.rows - info.first)};
#pragma unroll 1
      for (int first = info.first; first <= info.first + info.unmasked_after * kQueries; first += kQueries, ++count) {
        int* const flag = accum.turns + block_of(target) * DqAccum::kTurnsInBlock + half_across();
        const bool wanted = row() < target.rows && column() < accum.columns;
        ptx::wait_for_flag(flag, end + kKeys, wanted && first_shared_row < first + kQueries);
        from_consumer.wait(count);
#pragma unroll 1
        for (int index = 0; index < 4; ++index)
          DqGemm{tiles, terms, pipeline, term_pipelines, warp + index}.add_term(accum, target);
        ptx::tma_wait_for_reads();
        from_consumer.release(count);
        ptx::tma_wait_for_writes();
        ptx::set_flag(flag, end, wanted);
        target = {target.first_block + kQueries / 16, target.rows - kQueries};
      }
    });
  }

  // Writes the result of a finished GEMM as dq itself.
  ANYATTN_DEVICE void write(Term& dq, unsigned count, const Params& params, const WorkTile& work,
                            const TileInfo& tile) const {
    pipeline.release(count);
    dq.scale(params.scale);
    store_rows(query_rows<T>(params.dq, work.sequence, tile.q_head, params.head_dim).from(tile.first + row(), column()),
               dq);
  }

  ANYATTN_DEVICE void store_term(const Term& dq) const {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const float (&four)[4] = dq.blocks[0][block];
      terms.of_warp[warp][accum_offset<AccumOrder::by_lane>(4 * block) / 4] = {four[0], four[1], four[2], four[3]};
    }
    ptx::fence_async();
  }

  ANYATTN_DEVICE void add_term(const DqAccum& accum, DqTarget target) const {
    const int columns = min(accum.columns - column(), kColumns);
    const bool wanted = row() < target.rows && columns > 0;
    ptx::tma_reduce_add(accum.data + (block_of(target) * accum.columns + column()) * 16,
                        ptx::shared_address(terms.of_warp[warp]), 16 * columns * sizeof(float), wanted);
  }

  ANYATTN_DEVICE int64_t block_of(DqTarget target) const { return int64_t{target.first_block} + row() / 16; }
  ANYATTN_DEVICE int half_down() const { return kHalvesDown ? warp / 4 : 0; }
  ANYATTN_DEVICE int half_across() const { return kHalvesAcross ? warp / 4 : 0; }
  ANYATTN_DEVICE int row() const { return half_down() * kWarpgroupRows + warp % 4 * 16; }
  ANYATTN_DEVICE int column() const { return half_across() * kColumns; }
};

// This stands in where a kernel does not sum dQ over the tiles of keys.
struct NoDqGemm {
  struct Tiles {};
  struct Terms {};
};

}  // namespace anyattn::cuda::sm90
