// Steps along one side of the score matrix, past the tiles that the band, the mask or the bias wholly hides.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {

// The union of the flags of the cells that a rectangle touches.
ANYATTN_DEVICE unsigned cell_flags(const Cells& cells, const Sequence& sequence, int head, rules::Range rows,
                                   rules::Range keys) {
  const uint8_t* const plane = cells.data + sequence.entry * cells.batch + head * cells.head;
  const int last_row = (min(rows.hi, sequence.band.rows) - 1) / Cells::kRows;
  const int last_column = (min(keys.hi, sequence.band.keys) - 1) >> cells.log2_keys;
  unsigned flags = 0;
#pragma unroll 1
  for (int row = rows.lo / Cells::kRows; row <= last_row; ++row) {
#pragma unroll 1
    for (int column = keys.lo >> cells.log2_keys; column <= last_column; ++column) {
      flags |= plane[row * cells.row + column * cells.column];
    }
  }
  return flags;
}

struct Step {
  int first;    // the tile's first key or row; negative when the walk is over
  bool edge;    // the band may hide some of the tile
  bool masked;  // the mask does

  ANYATTN_DEVICE explicit operator bool() const { return first >= 0; }
};

// Walks along kSide in tiles of kSize, beside the fixed range `across` of the other side. A whole warp moves together.
// Only a general kernel looks at the cells: each lane at one of the next 32 tiles.
template <Side kSide, int kSize, bool kGeneral>
class Walk {
 public:
  ANYATTN_DEVICE Walk(const Sequence& sequence, rules::Range across) : across_(across) {
    const rules::Band& band = sequence.band;
    const bool along_keys = kSide == Side::keys;
    tiles_ = uniform(rules::tiles_touching(
        along_keys ? rules::keys_of_any_row(band, across) : rules::rows_of_any_key(band, across), kSize));
    clear_ = uniform(along_keys ? rules::keys_of_every_row(band, across) : rules::rows_of_every_key(band, across));
  }

  ANYATTN_DEVICE Step next(const Params& params, const Sequence& sequence, int head) {
    if constexpr (kGeneral) {
      if (params.cells.data != nullptr) return next_visible(params, sequence, head);
    }
    return tiles_.lo < tiles_.hi ? step_at(tiles_.lo++, false) : Step{-1, false, false};
  }

  // Keeps only one of `count` even parts of the walk.
  ANYATTN_DEVICE void keep_part(int part, int count) {
    const int size = (tiles_.hi - tiles_.lo + count - 1) / count;
    tiles_.lo += part * size;
    tiles_.hi = min(tiles_.hi, tiles_.lo + size);
  }

  // Passes the tiles from next()'s on that are wholly visible and have another after them, and counts them.
  ANYATTN_DEVICE int pass_steady_tiles() {
    const int count =
        kGeneral || tiles_.lo * kSize < clear_.lo ? 0 : max(min(clear_.hi / kSize, tiles_.hi - 1) - tiles_.lo, 0);
    tiles_.lo += count;
    return count;
  }

 private:
  ANYATTN_DEVICE static rules::Range uniform(rules::Range range) {
    return {warp_uniform(range.lo), warp_uniform(range.hi)};
  }

  ANYATTN_DEVICE Step step_at(int tile, bool masked) const {
    const int first = tile * kSize;
    return {first, first < clear_.lo || first + kSize > clear_.hi, masked};
  }

  ANYATTN_DEVICE Step next_visible(const Params& params, const Sequence& sequence, int head) {
    while (visible_ == 0) {
      if (tiles_.lo >= tiles_.hi) return {-1, false, false};
      const int tile = tiles_.lo + lane_index();
      const rules::Range along{tile * kSize, tile * kSize + kSize};
      unsigned flags = 0;
      if (tile < tiles_.hi) {
        flags = kSide == Side::keys ? cell_flags(params.cells, sequence, head, across_, along)
                                    : cell_flags(params.cells, sequence, head, along, across_);
      }
      visible_ = __ballot_sync(kWholeWarp, (flags & Cells::kSomeVisible) != 0);
      masked_ = __ballot_sync(kWholeWarp, (flags & Cells::kSomeMasked) != 0);
      tiles_.lo += 32;
    }
    const int lane = __ffs(static_cast<int>(visible_)) - 1;
    visible_ &= visible_ - 1;
    return step_at(tiles_.lo - 32 + lane, (masked_ >> lane & 1U) != 0);
  }

  rules::Range across_;
  rules::Range tiles_;
  rules::Range clear_;
  unsigned visible_ = 0;
  unsigned masked_ = 0;
};

}  // namespace anyattn::cuda
