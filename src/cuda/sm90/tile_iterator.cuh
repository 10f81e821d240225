// Only the producer runs the tile iterator. It tells the consumers what they need to know along with each tile.
#pragma once

#include "cuda/ptx/sm90.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/scheduler.cuh"

namespace anyattn::cuda::sm90 {

// A TileInfo describes one tile of the main loop, and counts the tiles right after it that need no masking and are not
// the last. Those get no TileInfo, since a load from shared memory can wait hundreds of cycles behind the tensor cores.
struct alignas(16) TileInfo {
  static constexpr int kEdge = 1;
  static constexpr int kMasked = 2;
  static constexpr int kLast = 4;

  int first;
  int q_head;
  int unmasked_after;
  int flags;

  ANYATTN_DEVICE VisibleTile tile() const { return {first, (flags & kEdge) != 0, (flags & kMasked) != 0}; }
  ANYATTN_DEVICE bool is_last() const { return (flags & kLast) != 0; }

  // Describes the first of the unmasked tiles after this one.
  ANYATTN_DEVICE TileInfo next_unmasked(int size) const { return {first + size, q_head, unmasked_after - 1, 0}; }

  ANYATTN_DEVICE TileInfo read_as_warp() const {
    const int4 words = ptx::load_in_first_lane<int4>(this);
    return {warp_uniform(words.x), warp_uniform(words.y), warp_uniform(words.z), warp_uniform(words.w)};
  }
};

// The sequence lies in shared memory, which is slow to read behind the tensor cores, so most calls skip that read.
ANYATTN_DEVICE int first_key_in_use(const Params& params, const Sequence& sequence) {
  return params.may_hide_first_keys ? rules::first_key_in_use(sequence.band) : 0;
}

// Calls visit(info, is_first, unused) for each TileInfo along kSide, over the heads of q that the work tile covers.
// `unused` counts the tile's first keys that are hidden from the whole sequence. A work tile that sees nothing
// gets one tile past the sequence's end, all zeros and all hidden, so that consumers need no case for it.
//
// Each step is written once, since short work tiles are bound by the instruction cache.
template <Side kSide, int kSize, bool kKnowsAlibi, class Visit>
ANYATTN_DEVICE void for_each_tile(const Params& params, const WorkTile& work, int work_size, const Visit& visit) {
  constexpr bool kAlongKeys = kSide == Side::keys;
  // ALiBi's scores climb towards the diagonal. Beginning there, and coming back for the rest in a second sweep, settles
  // the running max at once. Along the queries, each head has a sweep.
  const bool comes_back = kKnowsAlibi && params.alibi_slopes.data != nullptr && !params.batch_invariant;
  const int sweeps = kAlongKeys ? 1 + int{comes_back} : params.part_size;
  const int first_in_use = kAlongKeys ? first_key_in_use(params, work.sequence) : 0;
  TileInfo info{-1};  // A tile is visited once the next is known.
  bool is_first = true;
#pragma unroll 1
  for (int sweep = 0;; ++sweep) {
    const int head = kAlongKeys ? work.head : work.head * sweeps + sweep;
    TileIterator<kSide, kSize, true> tiles(work.sequence, {work.first, work.first + work_size});
    if (params.has_splits | (params.tile_mask.hulls.data != nullptr)) {
      begin_rare_steps();
      tiles.keep_hull(params.tile_mask, work.sequence, head);
      if (params.has_splits)
        tiles.keep_split(work.split, {static_cast<uint32_t>(warp_uniform(work.splits.value)), work.splits.multiplier,
                                      work.splits.shift});
    }
    if (comes_back) {
      const int position = max(min(work.sequence.band.offset, rules::kPositionLimit) + work.first, 0);
      const int diagonal = warp_uniform(position / kSize);
      sweep == 0 ? tiles.keep_from(diagonal) : tiles.keep_before(diagonal);
    }
#pragma unroll 1
    for (;;) {
      const VisibleTile tile = tiles.next(params, work.sequence, head);
      if (!tile) {
        if (sweep + 1 < sweeps) break;
        if (info.first < 0) {
          const int end = warp_uniform(kAlongKeys ? work.sequence.band.keys : work.sequence.band.rows);
          info = {(end + kSize - 1) / kSize * kSize, head, 0, TileInfo::kEdge};
        }
        info.flags |= TileInfo::kLast;
      }
      if (info.first >= 0) {
        visit(info, is_first, max(first_in_use - info.first, 0));
        is_first = false;
      }
      if (!tile) return;
      // The tile after one with unused keys gets a TileInfo, which keeps their filter out of the unmasked loops.
      info = {tile.first, head, tile.first < first_in_use ? 0 : tiles.skip_unmasked_tiles(params, tile),
              (tile.edge ? TileInfo::kEdge : 0) | (tile.masked ? TileInfo::kMasked : 0)};
    }
  }
}

}  // namespace anyattn::cuda::sm90
