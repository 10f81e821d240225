// This is GEMM 5 of backward, dQ += dS K. It sums over the keys of both consumers, so they put their rows of dS^T
// together in shared memory. Each then computes a 64 x 64 half of the tile's dQ, which TMA adds to the DqAccum. The
// GEMM lags one tile behind, so that neither consumer waits for the other.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/dq_accum.cuh"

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
template <class T, int kDim, int kQueries, int kKeys>
struct DqGemm {
  static constexpr int kHalf = 64;
  static_assert(kQueries * kDim == 2 * kHalf * kHalf);

  using Half = Fragment<16, kHalf>;

  struct Tiles {
    SharedTile<T, kKeys, kQueries> ds[2];
    float4 dq[8][16 * kHalf / 4];  // TMA reads each warp's result from here.
  };

  Tiles& tiles;
  Pipeline<2>& pipeline;
  int warp;

  ANYATTN_DEVICE void store_ds(unsigned count, const RegisterOperand<T, kQueries>& ds) const {
    pipeline.acquire(count);
    tiles.ds[pipeline.stage(count)].store(ds, 16 * warp);
  }

  // This waits for the stores of store_ds(), so it is best called a while later.
  ANYATTN_DEVICE void publish_ds(unsigned count) const {
    ptx::fence_async();
    pipeline.full[pipeline.stage(count)].arrive_as_warp();
  }

  ANYATTN_DEVICE void start(Half& dq, unsigned count, const SharedTile<T, kKeys, kDim>& k) const {
    start_gemm<T>(dq, columns_of(tiles.ds[pipeline.wait(count)], half_down()), columns_of(k, half_across()));
  }

  // Begins to add the result of a finished GEMM to global memory.
  ANYATTN_DEVICE void accumulate(const Half& dq, unsigned count, const DqAccum& accum, DqTarget target) const {
    pipeline.release(count);
    ptx::tma_wait_for_reads();
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kHalf / 8; ++block) {
      const float (&four)[4] = dq.blocks[0][block];
      tiles.dq[warp][accum_offset<AccumOrder::by_lane>(4 * block) / 4] = {four[0], four[1], four[2], four[3]};
    }
    ptx::fence_async();
    const int row = half_down() * kHalf + warp % 4 * 16;
    const int column = half_across() * kHalf;
    ptx::tma_reduce_add(accum.data + (int64_t{target.first_block} * 16 + row) * accum.columns + column * 16,
                        ptx::shared_address(tiles.dq[warp]), sizeof tiles.dq[0],
                        row < target.rows && column < accum.columns);
  }

  ANYATTN_DEVICE int half_down() const { return kQueries > kHalf ? warp / 4 : 0; }
  ANYATTN_DEVICE int half_across() const { return kDim > kHalf ? warp / 4 : 0; }
};

// This stands in where a kernel does not accumulate dQ.
struct NoDqGemm {
  struct Tiles {};
};

}  // namespace anyattn::cuda::sm90
