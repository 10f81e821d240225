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

// In an ordered sum, each warp's term for a block of dQ follows that of the next tile of keys, which the scheduler has
// handed out earlier. A tile of keys goes by its end.
class DqTurns {
 public:
  ANYATTN_DEVICE void begin_work(const WorkTile& work, int size) {
    own_ = warp_uniform(work.first + size);
    next_ = own_ + size;
    const rules::Range rows = rules::rows_of_any_key(work.sequence.band, {own_, next_});
    first_shared_row_ = warp_uniform(rows.lo < rows.hi ? rows.lo : rules::kPositionLimit);
  }

  // The tile of queries ends before `end_row`. The block gets no term unless `wanted`.
  ANYATTN_DEVICE void wait(int* turn, int end_row, bool wanted) {
    ptx::wait_for_flag(turn, next_, wanted && first_shared_row_ < end_row);
    held_ = wanted ? turn : nullptr;
  }

  // Passes on the last block that was waited for, once its term has reached memory.
  ANYATTN_DEVICE void pass() {
    ptx::tma_wait_for_writes();
    ptx::set_flag(held_, own_, held_ != nullptr);
    held_ = nullptr;
  }

 private:
  int own_, next_, first_shared_row_;
  int* held_ = nullptr;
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

  // Begins to add the result of a finished GEMM to global memory. `tile` is the tile of queries.
  ANYATTN_DEVICE void accumulate(const Term& dq, unsigned count, const DqAccum& accum, DqTarget target,
                                 const TileInfo& tile, DqTurns& turns) const {
    pipeline.release(count);
    if constexpr (kSum == DqSum::ordered) {
      turns.pass();
    } else {
      ptx::tma_wait_for_reads();
    }
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const float (&four)[4] = dq.blocks[0][block];
      terms.of_warp[warp][accum_offset<AccumOrder::by_lane>(4 * block) / 4] = {four[0], four[1], four[2], four[3]};
    }
    ptx::fence_async();
    const int columns = min(accum.columns - column(), kColumns);
    const bool wanted = row() < target.rows && columns > 0;
    const int64_t block = int64_t{target.first_block} + row() / 16;
    if constexpr (kSum == DqSum::ordered)
      turns.wait(accum.turns + block * DqAccum::kTurnsInBlock + half_across(), tile.first + kQueries, wanted);
    ptx::tma_reduce_add(accum.data + (block * accum.columns + column()) * 16, ptx::shared_address(terms.of_warp[warp]),
                        16 * columns * sizeof(float), wanted);
  }

  // Writes the result of a finished GEMM as dq itself.
  ANYATTN_DEVICE void write(Term& dq, unsigned count, const Params& params, const WorkTile& work,
                            const TileInfo& tile) const {
    pipeline.release(count);
    dq.scale(params.scale);
    store_rows(query_rows<T>(params.dq, work.sequence, tile.q_head, params.head_dim).from(tile.first + row(), column()),
               dq);
  }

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
