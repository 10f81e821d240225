// The producer alone decides which tiles stream past a piece of work, and tells the consumers with each tile.
#pragma once

#include "cuda/ptx/sm90.cuh"
#include "cuda/tile/walk.cuh"

namespace anyattn::cuda::sm90 {

// A tile, and the `steady` ones that follow it in order, which are wholly visible and not the last. Those get no Stop
// of their own, since a load from shared memory can wait hundreds of cycles behind the tensor cores.
struct alignas(16) Stop {
  static constexpr int kEdge = 1;
  static constexpr int kMasked = 2;
  static constexpr int kLast = 4;

  int first;
  int head;  // of q
  int steady;
  int flags;

  ANYATTN_DEVICE Step step() const { return {first, (flags & kEdge) != 0, (flags & kMasked) != 0}; }
  ANYATTN_DEVICE bool last() const { return (flags & kLast) != 0; }

  ANYATTN_DEVICE Stop read_as_warp() const {
    const int4 words = ptx::load_in_first_lane<int4>(this);
    return {warp_uniform(words.x), warp_uniform(words.y), warp_uniform(words.z), warp_uniform(words.w)};
  }
};

// The sequence lies in shared memory, which is slow to read behind the tensor cores, so only a window pays for that.
ANYATTN_DEVICE int first_key_in_use(const Params& params, const Sequence& sequence) {
  return params.window_left == rules::kUnbounded ? 0 : rules::first_key_in_use(sequence.band);
}

// Calls visit(stop, is_first, unused) for each Stop along kSide, over the heads of q that the work covers. `unused`
// counts the tile's first keys that the window hides from the whole sequence. Work that sees
// nothing gets one tile past the sequence's end, all zeros and all hidden, so that consumers need no case for it.
template <Side kSide, int kSize, int kKeptSize, bool kGeneral, class Visit>
ANYATTN_DEVICE void follow_route(const Params& params, const Work& work, const Visit& visit) {
  using TileWalk = Walk<kSide, kSize, kGeneral>;
  const auto fresh_walk = [&] { return TileWalk(work.sequence, {work.first, work.first + kKeptSize}); };
  const auto heads = [&] { return kSide == Side::queries ? params.part_size : 1; };
  int head = work.head * heads();
  TileWalk walk = fresh_walk();
  const auto advance = [&] {
    for (;;) {
      const Step step = walk.next(params, work.sequence, head);
      if (step || kSide == Side::keys || head + 1 == (work.head + 1) * heads()) return step;
      ++head;
      walk = fresh_walk();
    }
  };

  const int first_in_use = first_key_in_use(params, work.sequence);
  Step step = advance();
  if (!step) {
    const int end = kSide == Side::keys ? work.sequence.band.keys : work.sequence.band.rows;
    step = {(end + kSize - 1) / kSize * kSize, true, false};
  }
  for (bool is_first = true; step; is_first = false) {
    // Only a tile with a Stop may follow one with unused keys, which keeps their filter out of the steady loops.
    const bool has_unused_keys = kSide == Side::keys && step.first < first_in_use;
    Stop stop{step.first, head, has_unused_keys ? 0 : walk.pass_steady_tiles(),
              (step.edge ? Stop::kEdge : 0) | (step.masked ? Stop::kMasked : 0)};
    step = advance();
    if (!step) stop.flags |= Stop::kLast;
    visit(stop, is_first, has_unused_keys ? first_in_use - stop.first : 0);
  }
}

}  // namespace anyattn::cuda::sm90
