// The sm90 kernels are warp-specialised. A scheduler warp finds work tiles, a producer warp has TMA load their operands
// into pipelines, and warpgroups of consumers compute. This file holds what keeps them in step.
#pragma once

#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/tile_iterator.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda::sm90 {

// A Pipeline holds the barriers of kStages buffers that are filled and emptied in turn. The producer and the consumers
// each count the buffers that they have been through, and that count gives both the stage and the barriers' phase.
template <int kStages>
struct Pipeline {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  ANYATTN_DEVICE static unsigned stage(unsigned count) { return count % kStages; }

  ANYATTN_DEVICE void init(int consumers, int producers = 1) {
#pragma unroll
    for (int index = 0; index < kStages; ++index) {
      full[index].init(producers);
      empty[index].init(consumers);
    }
  }

  // The producer waits here for the stage to be empty, and gets the barrier on which to say that it is full.
  ANYATTN_DEVICE ptx::Barrier& acquire(unsigned count) {
    empty[stage(count)].wait((count / kStages + 1) % 2);
    return full[stage(count)];
  }

  // A consumer waits here for the stage to be full, and gets its index.
  ANYATTN_DEVICE unsigned wait(unsigned count) const {
    full[stage(count)].wait(count / kStages % 2);
    return stage(count);
  }

  // Every consumer warp calls this when it has done with the stage.
  ANYATTN_DEVICE void release(unsigned count) { empty[stage(count)].arrive_as_warp(); }

  // An arrival orders only its own thread's reads. A pipeline whose stages every lane reads counts lanes, and takes
  // this.
  ANYATTN_DEVICE void release_as_lane(unsigned count) { empty[stage(count)].arrive(); }
};

// TMA fills with zeros only past a sequence's end, but the keys before its first in use may hold NaN too. So a tile
// that begins with `unused` such keys lands on this barrier first, and the producer zeroes them before it hands it on.
class UnusedKeyFilter {
 public:
  ANYATTN_DEVICE void init() {
    landed_.init(1);
    parity_ = 0;
  }

  // Gives the barrier on which the loads must complete.
  ANYATTN_DEVICE ptx::Barrier& barrier_for(int unused, ptx::Barrier& full) { return unused > 0 ? landed_ : full; }

  // The producer warp calls this after it has issued the loads.
  template <class Tiles>
  ANYATTN_DEVICE void hand_on(Tiles& tiles, int unused, ptx::Barrier& full) {
    if (__builtin_expect(unused <= 0, 1)) return;
    __syncwarp();
    landed_.wait(parity_);
    tiles.zero_first_rows(unused);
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

// The tile scheduler finds each work tile of a persistent block, and carries it to the producer and the consumers. It
// has a warp of its own, so that its waits for memory pass while the producer loads. An idle work tile ends the kernel.
class TileScheduler {
 public:
  ANYATTN_DEVICE void init(int consumer_warps) { pipeline_.init(32 * consumer_warps); }

  // The scheduler warp calls this. With kInOrder even the first work tile comes from the counter, so a block that is
  // running has taken every earlier one, and may be waited for.
  template <Side kSide, bool kInOrder = false, bool kIsForward = false>
  ANYATTN_DEVICE void run(const Params& params, const SchedulerArguments& arguments, bool bad_offsets) {
    const unsigned given = kInOrder ? 0 : gridDim.x;
    if (kInOrder) ptx::wait_for_earlier_kernels();
    unsigned count = 0;
    for (unsigned round = 1, index = kInOrder ? next_index(arguments, 0, given) : blockIdx.x;
         index < arguments.schedule.count; index = next_index(arguments, round++, given)) {
      const WorkTile work = find_work_tile<kSide, kIsForward>(params, arguments.schedule, index, bad_offsets);
      if (!work.idle) publish(count, [&](WorkTile& slot) { slot = work; });
      ptx::wait_for_earlier_kernels();
      if (kIsForward && work.idle && arguments.schedule.listed != nullptr) break;
      if (work.idle) continue;
      // Only forward has pages. Its epilogue alone reads the filler, and comes after the wait for the next work tile.
      if (kIsForward && is_paged(params) && __any_sync(kWholeWarp, finds_bad_page(params, work, lane_index(), 32)) &&
          ptx::elect_one()) {
        slots_[pipeline_.stage(count)].sequence.filler = kNanBits;
      }
      ++count;
      ptx::named_sync(kNextWanted, 64);
    }
    publish(count, [](WorkTile& slot) { slot.idle = true; });
    ptx::wait_for_earlier_kernels();  // Even a block without work must not end before them.
  }

  // The producer warp calls this, and it calls load(work, info, is_first, unused) for each TileInfo of each work tile.
  // Another warp may go along, if it `follows`.
  template <Side kInnerSide, int kInnerSize, bool kKnowsAlibi = false, class Load>
  ANYATTN_DEVICE void produce(const Params& params, const SchedulerArguments& arguments, const Load& load,
                              bool follows = false) const {
    // Without a tile mask, it finds its first tile without reading memory.
    if (params.tile_mask.data != nullptr) ptx::wait_for_earlier_kernels();
    for (unsigned count = 0; !warp_uniform(wait(count).idle); ++count) {
      const WorkTile& work = (*this)[count];
      const auto visit = [&](const TileInfo& info, bool is_first, int unused) {
        if (!follows && (arguments.looks_ahead ? is_first : info.is_last())) ptx::named_arrive(kNextWanted, 64);
        ptx::wait_for_earlier_kernels();
        load(work, info, is_first, unused);
      };
      for_each_tile<kInnerSide, kInnerSize, kKnowsAlibi>(params, work, arguments.schedule.tile_size.value, visit);
    }
  }

  ANYATTN_DEVICE const WorkTile& wait(unsigned count) const { return slots_[pipeline_.wait(count)]; }
  ANYATTN_DEVICE const WorkTile& operator[](unsigned count) const { return slots_[pipeline_.stage(count)]; }
  ANYATTN_DEVICE void release(unsigned count) { pipeline_.release_as_lane(count); }

 private:
  static constexpr int kSlots = 4;
  static constexpr int kNextWanted = 5;  // This named barrier follows those of the ping-pong barrier.

  // Without a counter, rounds alternate in direction, which evens out tiles that are sorted by length.
  ANYATTN_DEVICE static unsigned next_index(const SchedulerArguments& arguments, unsigned round, unsigned given) {
    if (arguments.counters == nullptr)
      return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    return given + warp_uniform(lane_index() == 0 ? atomicAdd(arguments.counters + blockIdx.y, 1) : 0);
  }

  template <class Write>
  ANYATTN_DEVICE void publish(unsigned count, const Write& write) {
    ptx::Barrier& full = pipeline_.acquire(count);
    if (ptx::elect_one()) {
      write(slots_[pipeline_.stage(count)]);
      full.arrive();
    }
    __syncwarp();
  }

  Pipeline<kSlots> pipeline_;
  WorkTile slots_[kSlots];
};

// The ping-pong barrier makes the consumers start their GEMMs in turn, so that one's softmax runs under another's
// GEMMs.
template <int kConsumers>
class PingPongBarrier {
 public:
  ANYATTN_DEVICE explicit PingPongBarrier(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass_turn();
  }

  ANYATTN_DEVICE void wait_for_turn() const {
    if (kConsumers > 1) ptx::named_sync(1 + consumer_, 256);
  }

  ANYATTN_DEVICE void pass_turn() const {
    if (kConsumers > 1) ptx::named_arrive(consumer_ == kConsumers - 1 ? 1 : 2 + consumer_, 256);
  }

 private:
  int consumer_;
};

inline constexpr int kProducerWarp = 0;
inline constexpr int kSchedulerWarp = 1;
inline constexpr int kFirstWriterWarp = 2;  // Only backward's ordered sum has these.
inline constexpr int kValueWarp = 2;        // In forward, it loads V where that comes in pieces.
inline constexpr int kFirstConsumerWarp = 4;

struct BlockStart {
  int warp;
  bool bad_offsets;
};

// Sets up a block's barriers, and has all its warps look for bad offsets.
template <class Init>
ANYATTN_DEVICE BlockStart start_block(const Params& params, const Init& init) {
  const int warp = warp_index();
  if (warp == 0 && ptx::elect_one()) init();
  __syncthreads();
  wait_for_lengths(params);
  return {warp, scan_offsets(params)};
}

}  // namespace anyattn::cuda::sm90
