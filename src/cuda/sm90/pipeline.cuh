// How a block's warps cooperate: one producer warp finds work and loads tiles into rings, and warpgroups of consumers
// compute.
#pragma once

#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/arguments.hpp"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::sm90 {

// The barriers of kStages buffers that are filled and emptied in turn. Both sides number the uses from 0.
template <int kStages>
struct Ring {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  ANYATTN_DEVICE static unsigned stage(unsigned use) { return use % kStages; }

  ANYATTN_DEVICE void init(int consumers, int producers = 1) {
#pragma unroll
    for (int index = 0; index < kStages; ++index) {
      full[index].init(producers);
      empty[index].init(consumers);
    }
  }

  // The producer waits for the buffer to be free, and gets the barrier on which to say that it is full.
  ANYATTN_DEVICE ptx::Barrier& acquire(unsigned use) {
    empty[stage(use)].wait((use / kStages + 1) % 2);
    return full[stage(use)];
  }

  ANYATTN_DEVICE unsigned await(unsigned use) const {
    full[stage(use)].wait(use / kStages % 2);
    return stage(use);
  }

  // Every consumer warp calls this.
  ANYATTN_DEVICE void release(unsigned use) { empty[stage(use)].arrive_as_warp(); }

  // An arrival orders only its own thread's reads. A ring whose buffers every lane reads counts lanes, and takes this.
  ANYATTN_DEVICE void release_as_lane(unsigned use) { empty[stage(use)].arrive(); }
};

// TMA fills with zeros only past a sequence's end, but the keys left of its window may hold NaN too. So a tile that
// begins with `unused` such keys lands on this barrier first, and the producer zeroes them before it hands the tile on.
class UnusedKeyFilter {
 public:
  ANYATTN_DEVICE void init() {
    landed_.init(1);
    parity_ = 0;
  }

  // Gives the barrier on which the loads must complete.
  ANYATTN_DEVICE ptx::Barrier& barrier_for(int unused, ptx::Barrier& full) { return unused > 0 ? landed_ : full; }

  // The producer warp calls this after it has issued the loads.
  template <class Tile>
  ANYATTN_DEVICE void hand_on(Tile* tiles, int count, int unused, ptx::Barrier& full) {
    if (__builtin_expect(unused <= 0, 1)) return;
    __syncwarp();
    landed_.wait(parity_);
#pragma unroll 1
    for (int index = 0; index < count; ++index) tiles[index].zero_first_rows(unused);
    ptx::fence_async();
    __syncwarp();
    if (ptx::elect_one()) {
      parity_ ^= 1U;
      full.arrive();
    }
    __syncwarp();
  }

 private:
  ptx::Barrier landed_;
  unsigned parity_;
};

// Carries each piece of work from the producer to the consumers. An idle one ends the kernel.
class WorkQueue {
 public:
  ANYATTN_DEVICE void init(int consumer_warps) { ring_.init(32 * consumer_warps); }

  // The producer warp calls load(work) for each of the block's tiles.
  template <Side kSide, int kTileSize, class Load>
  ANYATTN_DEVICE void produce(const Params& params, const Tour& tour, const Load& load) {
    unsigned use = 0;
    await_lengths(params);
    // A producer that keeps keys has no register to spare for the verdict, and asks again for each piece of work.
    const bool verdict = kSide == Side::queries && warp_uniform(has_bad_offsets(params)) != 0;
    for (unsigned round = 1, index = blockIdx.x; index < tour.schedule.count; index = following(tour, round++)) {
      const bool bad_offsets = kSide == Side::queries ? verdict : has_bad_offsets(params);
      const Work work = locate<kSide, kTileSize>(params, tour.schedule, index, bad_offsets);
      ptx::await_earlier_kernels();
      if (!work.idle) load(publish(use++, [&](Work& slot) { slot = work; }));
    }
    publish(use, [](Work& slot) { slot.idle = true; });
  }

  ANYATTN_DEVICE const Work& await(unsigned use) const { return slots_[ring_.await(use)]; }
  ANYATTN_DEVICE const Work& operator[](unsigned use) const { return slots_[ring_.stage(use)]; }
  ANYATTN_DEVICE void release(unsigned use) { ring_.release_as_lane(use); }

 private:
  static constexpr int kSlots = 4;

  // Without a counter, rounds alternate in direction, which evens out tiles that are sorted by length.
  ANYATTN_DEVICE static unsigned following(const Tour& tour, unsigned round) {
    if (tour.next == nullptr) return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    return gridDim.x + warp_uniform(lane_index() == 0 ? atomicAdd(tour.next, 1) : 0);
  }

  template <class Write>
  ANYATTN_DEVICE const Work& publish(unsigned use, const Write& write) {
    ptx::Barrier& full = ring_.acquire(use);
    Work& slot = slots_[ring_.stage(use)];
    if (ptx::elect_one()) {
      write(slot);
      full.arrive();
    }
    __syncwarp();
    return slot;
  }

  Ring<kSlots> ring_;
  Work slots_[kSlots];
};

// The consumers start their products in turn, so that one's softmax runs under another's products.
template <int kGroups>
class Turns {
 public:
  ANYATTN_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  ANYATTN_DEVICE void take() const {
    if (kGroups > 1) ptx::named_sync(1 + group_, 256);
  }

  ANYATTN_DEVICE void pass() const {
    if (kGroups > 1) ptx::named_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 256);
  }

 private:
  int group_;
};

// Sets up a block's barriers and returns the warp's index. Warp 0 is the producer.
template <class Init>
ANYATTN_DEVICE int start_block(const Init& init) {
  ptx::let_next_kernel_start();
  const int warp = warp_index();
  if (warp == 0 && ptx::elect_one()) init();
  __syncthreads();
  return warp;
}

}  // namespace anyattn::cuda::sm90
