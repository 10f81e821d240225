// The tile iterator steps along one side of the score matrix, past the tiles that the band or the tile mask wholly
// hides.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"
#include "cuda/tile/tile_mask.cuh"

namespace anyattn::cuda {

struct VisibleTile {
  int first;    // This is the tile's first key or row. It is negative when no tile is left.
  bool edge;    // The band may hide some of the tile.
  bool masked;  // The masks may hide some of it.

  ANYATTN_DEVICE explicit operator bool() const { return first >= 0; }
};

// Iterates along kSide in tiles of kSize, beside the fixed range `across` of the other side. A whole warp moves
// together. With kMasks it reads the tile mask, where each lane looks up one of the next 32 tiles.
template <Side kSide, int kSize, bool kMasks>
class TileIterator {
 public:
  ANYATTN_DEVICE TileIterator(const Params& params, const Sequence& sequence, int head, rules::Range across)
      : across_(across) {
    const rules::Band& band = sequence.band;
    const bool along_keys = kSide == Side::keys;
    tiles_ = uniform(rules::tiles_touching(
        along_keys ? rules::keys_of_any_row(band, across) : rules::rows_of_any_key(band, across), kSize));
    unmasked_ = uniform(along_keys ? rules::keys_of_every_row(band, across) : rules::rows_of_every_key(band, across));
    if (kMasks && __builtin_expect(params.tile_mask.hulls.data != nullptr, 0) && tiles_.lo < tiles_.hi) {
      const rules::Range hull =
          rules::tiles_touching(visible_hull<kSide>(params.tile_mask, sequence, head, across), kSize);
      tiles_ = uniform({max(tiles_.lo, hull.lo), max(tiles_.lo, min(tiles_.hi, hull.hi))});
      tiles_.lo = min(tiles_.lo, tiles_.hi);
    }
  }

  ANYATTN_DEVICE VisibleTile next(const Params& params, const Sequence& sequence, int head) {
    if constexpr (kMasks) {
      if (params.tile_mask.data != nullptr) return next_visible(params, sequence, head);
    }
    return tiles_.lo < tiles_.hi ? tile_at(tiles_.lo++, false) : VisibleTile{-1, false, false};
  }

  // These keep only one of `count` even splits of the tiles.
  ANYATTN_DEVICE void keep_split(int index, int count) { keep(index, (tiles_.hi - tiles_.lo + count - 1) / count); }
  ANYATTN_DEVICE void keep_split(int index, Divisor count) {
    if (count.value == 1) return;
    keep(warp_uniform(index), warp_uniform(divide(tiles_.hi - tiles_.lo + count.value - 1, count).quotient));
  }

  ANYATTN_DEVICE void keep_from(int tile) { tiles_.lo = max(tiles_.lo, tile); }
  ANYATTN_DEVICE void keep_before(int tile) { tiles_.hi = min(tiles_.hi, tile); }

  // Skips the tiles right after `tile` that need no masking and have another after them, and counts them.
  ANYATTN_DEVICE int skip_unmasked_tiles(const Params& params, VisibleTile tile) {
    const int next = tile.first / kSize + 1;
    const int in_band = next * kSize < unmasked_.lo ? 0 : max(min(unmasked_.hi / kSize, tiles_.hi - 1) - next, 0);
    if (!kMasks || params.tile_mask.data == nullptr) {
      tiles_.lo += in_band;
      return in_band;
    }
    if (visible_ == 0) return 0;
    const int lane = next - (tiles_.lo - 32);
    const int before_last = 31 - __clz(static_cast<int>(visible_)) - lane;
    const int clear = __ffs(static_cast<int>(~((visible_ & ~masked_) >> lane))) - 1;
    const int count = warp_uniform(min(in_band, min(before_last, clear)));
    visible_ &= ~0U << (lane + count);
    return count;
  }

 private:
  ANYATTN_DEVICE static rules::Range uniform(rules::Range range) {
    return {warp_uniform(range.lo), warp_uniform(range.hi)};
  }

  ANYATTN_DEVICE void keep(int index, int size) {
    tiles_.lo += index * size;
    tiles_.hi = min(tiles_.hi, tiles_.lo + size);
  }

  ANYATTN_DEVICE VisibleTile tile_at(int tile, bool masked) const {
    const int first = tile * kSize;
    return {first, first < unmasked_.lo || first + kSize > unmasked_.hi, masked};
  }

  ANYATTN_DEVICE VisibleTile next_visible(const Params& params, const Sequence& sequence, int head) {
    while (visible_ == 0) {
      if (tiles_.lo >= tiles_.hi) return {-1, false, false};
      const int tile = tiles_.lo + lane_index();
      const rules::Range along{tile * kSize, tile * kSize + kSize};
      unsigned flags = 0;
      if (tile < tiles_.hi) {
        flags = kSide == Side::keys ? tile_mask_flags(params, sequence, head, across_, along)
                                    : tile_mask_flags(params, sequence, head, along, across_);
      }
      visible_ = __ballot_sync(kWholeWarp, (flags & rules::kSomeVisible) != 0);
      masked_ = __ballot_sync(kWholeWarp, (flags & rules::kSomeMasked) != 0);
      tiles_.lo += 32;
    }
    const int lane = __ffs(static_cast<int>(visible_)) - 1;
    visible_ &= visible_ - 1;
    return tile_at(tiles_.lo - 32 + lane, (masked_ >> lane & 1U) != 0);
  }

  rules::Range across_;
  rules::Range tiles_;
  rules::Range unmasked_;
  unsigned visible_ = 0;
  unsigned masked_ = 0;
};

}  // namespace anyattn::cuda
