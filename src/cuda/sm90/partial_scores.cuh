// Where both consumers take the same rows and half of the head dim each, each has only a term of S and of dP. They
// trade those here, and then hold the same sums.
#pragma once

#include "cuda/ptx/sm90.cuh"
#include "cuda/tile/fragment.cuh"

namespace anyattn::cuda::sm90 {

template <int kColumns, int kCount, int kBuffers>
class PartialScores {
 public:
  // Both consumers call this with kCount fragments, and with the count of their steps so far.
  template <class... Tiles>
  ANYATTN_DEVICE void add_up(unsigned step, Tiles&... tiles) {
    static_assert(sizeof...(Tiles) == kCount);
    constexpr int kBarrier = 1;  // Such a kernel has no ping-pong barrier.
    const int own = threadIdx.x % kThreads;
    auto& terms = terms_[step % kBuffers];
    if (kBuffers == 1) ptx::named_sync(kBarrier, kThreads);
    int index = 0;
    (each_block(tiles, [&](float (&four)[4]) { terms[index++][own] = {four[0], four[1], four[2], four[3]}; }), ...);
    ptx::named_sync(kBarrier, kThreads);
    index = 0;
    (each_block(tiles,
                [&](float (&four)[4]) {
                  const float4 other = terms[index++][own ^ kThreads / 2];
                  four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
                }),
     ...);
  }

 private:
  static constexpr int kThreads = 256;

  template <class Visit>
  ANYATTN_DEVICE static void each_block(Fragment<16, kColumns>& tile, const Visit& visit) {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) visit(tile.blocks[0][block]);
  }

  // With two buffers, one barrier a step also keeps a consumer from overwriting what the other has yet to read.
  float4 terms_[kBuffers][kCount * kColumns / 8][kThreads];
};

struct WholeScores {};

}  // namespace anyattn::cuda::sm90
