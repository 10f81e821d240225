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
template <Side kSide, int kSize, bool kKnowsAlibi, class Visit>
ANYATTN_DEVICE void for_each_tile(const Params& params, const WorkTile& work, int work_size, const Visit& visit) {
  using Iterator = TileIterator<kSide, kSize, true>;
  const auto heads = [&] { return kSide == Side::queries ? params.part_size : 1; };
  int head = work.head * heads();
  const auto from_start = [&] {
    Iterator all(params, work.sequence, head, {work.first, work.first + work_size});
    if (params.has_splits)
      all.keep_split(work.split, {static_cast<uint32_t>(warp_uniform(work.splits.value)), work.splits.multiplier,
                                  work.splits.shift});
    return all;
  };
  Iterator tiles = from_start();
  // ALiBi's scores climb towards the diagonal. Beginning there, and coming back for the rest, settles the running max
  // at once.
  const auto diagonal = [&] {
    return warp_uniform(max(min(work.sequence.band.offset, rules::kPositionLimit) + work.first, 0) / kSize);
  };
  bool comes_back = kKnowsAlibi && params.alibi_slopes.data != nullptr && !params.batch_invariant;
  if (comes_back) tiles.keep_from(diagonal());
  const auto advance = [&] {
    for (;;) {
      const VisibleTile tile = tiles.next(params, work.sequence, head);
      if (!tile && comes_back) {
        comes_back = false;
        tiles = from_start();
        tiles.keep_before(diagonal());
        continue;
      }
      if (tile || kSide == Side::keys || head + 1 == (work.head + 1) * heads()) return tile;
      ++head;
      tiles = from_start();
    }
  };

  const int first_in_use = first_key_in_use(params, work.sequence);
  VisibleTile tile = advance();
  if (!tile) {
    const int end = kSide == Side::keys ? work.sequence.band.keys : work.sequence.band.rows;
    tile = {(end + kSize - 1) / kSize * kSize, true, false};
  }
  for (bool is_first = true; tile; is_first = false) {
    // The tile after one with unused keys gets a TileInfo, which keeps their filter out of the unmasked loops.
    const bool has_unused_keys = kSide == Side::keys && tile.first < first_in_use;
    TileInfo info{tile.first, head, has_unused_keys ? 0 : tiles.skip_unmasked_tiles(params, tile),
                  (tile.edge ? TileInfo::kEdge : 0) | (tile.masked ? TileInfo::kMasked : 0)};
    tile = advance();
    if (!tile) info.flags |= TileInfo::kLast;
    visit(info, is_first, has_unused_keys ? first_in_use - info.first : 0);
  }
}

}  // namespace anyattn::cuda::sm90
