// The fifth product of backward. The two consumers pool their score gradients in shared memory, and each multiplies for
// a 64 x 64 half of dq, which the copy engine adds to global memory. The product lags one tile behind, so that neither
// consumer waits for the other.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/dq_sums.cuh"

namespace anyattn::cuda::sm90 {

// Where a tile of queries adds its dq.
struct alignas(8) DqTarget {
  unsigned first_block;  // of 16 rows, in RowTerms' order
  int rows;

  ANYATTN_DEVICE DqTarget read_as_warp() const {
    const int2 words = ptx::load_in_first_lane<int2>(this);
    return {static_cast<unsigned>(warp_uniform(words.x)), warp_uniform(words.y)};
  }
};

template <class T, int kDim, int kQueries, int kKeys>
class DqAdder {
 public:
  static constexpr int kHalf = 64;
  static_assert(kQueries * kDim == 2 * kHalf * kHalf);

  using Half = Fragment<16, kHalf>;

  struct Tiles {
    SharedTile<T, kKeys, kQueries> gradients[2];
    float4 outgoing[8][16 * kHalf / 4];
  };

  ANYATTN_DEVICE DqAdder(Tiles& tiles, Ring<2>& ring, int warp) : tiles_(tiles), ring_(ring), warp_(warp) {}

  ANYATTN_DEVICE void pool(unsigned use, const Packed<T, kQueries>& gradients) const {
    ring_.acquire(use);
    tiles_.gradients[ring_.stage(use)].store(gradients, 16 * warp_);
  }

  // Best called a while after pool(), since it waits for those stores.
  ANYATTN_DEVICE void announce(unsigned use) const {
    ptx::fence_async();
    ring_.full[ring_.stage(use)].arrive_as_warp();
  }

  ANYATTN_DEVICE void start(Half& dq, unsigned use, const SharedTile<T, kKeys, kDim>& k) const {
    start_product<T>(dq, columns_of(tiles_.gradients[ring_.await(use)], half_down()), columns_of(k, half_across()));
  }

  // For a product that has finished.
  ANYATTN_DEVICE void send(const Half& dq, unsigned use, const DqSums& sums, DqTarget target) const {
    ring_.release(use);
    ptx::wait_for_bulk_reads();
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kHalf / 8; ++block) {
      const float (&four)[4] = dq.blocks[0][block];
      tiles_.outgoing[warp_][sum_offset<SumOrder::by_lane>(4 * block) / 4] = {four[0], four[1], four[2], four[3]};
    }
    ptx::fence_async();
    const int row = half_down() * kHalf + warp_ % 4 * 16;
    const int column = half_across() * kHalf;
    ptx::add_in_bulk(sums.data + (int64_t{target.first_block} * 16 + row) * sums.columns + column * 16,
                     ptx::shared_address(tiles_.outgoing[warp_]), sizeof tiles_.outgoing[0],
                     row < target.rows && column < sums.columns);
  }

 private:
  ANYATTN_DEVICE int half_down() const { return kQueries > kHalf ? warp_ / 4 : 0; }
  ANYATTN_DEVICE int half_across() const { return kDim > kHalf ? warp_ / 4 : 0; }

  Tiles& tiles_;
  Ring<2>& ring_;
  int warp_;
};

// Stands in where a kernel adds no dq.
struct NoDqAdder {
  struct Tiles {};
};

}  // namespace anyattn::cuda::sm90
