// Dense masks, biases of -inf, key ranges and block masks are all lowered to one tile mask. It cuts a sequence's scores
// into tiles, and holds flags for each. A kernel skips a tile without kSomeVisible, runs its plain loop on one without
// kSomeMasked, and tests the masks themselves only in the others. Flags may overstate, but never understate.
#pragma once

#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

static const unsigned kSomeVisible = 1;
static const unsigned kSomeMasked = 2;

// A tile has this many rows, and a block of a block mask has this many rows and keys.
static const int kLog2MaskBlock = 6;
static const int kMaskBlock = 1 << kLog2MaskBlock;
static const int kMostMaskTilesInRow = 2048;

// A tile is as wide as a block, unless a sequence with room for `keys` would then have too many in a row.
ANYATTN_RULE int log2_mask_tile_keys(int keys) {
  int log2_keys = kLog2MaskBlock;
  while ((keys - 1) >> log2_keys >= kMostMaskTilesInRow) ++log2_keys;
  return log2_keys;
}

// Each sequence of a varlen batch begins a row of tiles. Giving each a spare row lets that follow from its offset.
ANYATTN_RULE int first_mask_tile_row(int batch_index, int q_begin) {
  return (q_begin >> kLog2MaskBlock) + batch_index + 1;
}

// The flags of two parts of the scores are joined by |. This gives those of one part under two masks.
ANYATTN_RULE unsigned flags_under_both(unsigned first, unsigned second) {
  return (first & second & kSomeVisible) | ((first | second) & kSomeMasked);
}

// Gives the bits of a range among the 32 indices from `first`, which is 0 or more. The range may hold any numbers.
ANYATTN_RULE unsigned bits_of_range(Range range, int first) {
  const int lo = clamped(range.lo, first, first + 32) - first;
  const int hi = clamped(range.hi, first, first + 32) - first;
  return hi > lo ? (~0U >> (32 - (hi - lo))) << lo : 0U;
}

// A row sees the union of at most this many key ranges.
static const int kMostKeyRanges = 16;

// Of the tiles along `keys` keys, a row sees something in those that one of its ranges touches.
ANYATTN_RULE Range tiles_touched_by(Range range, int keys, int log2_keys) {
  const int lo = clamped(range.lo, 0, keys);
  const int hi = clamped(range.hi, 0, keys);
  if (hi <= lo) return {0, 0};
  return {lo >> log2_keys, ((hi - 1) >> log2_keys) + 1};
}

// It sees all of those that one of its ranges covers. The last tile may be short.
ANYATTN_RULE Range tiles_covered_by(Range range, int keys, int log2_keys) {
  const Range touched = tiles_touched_by(range, keys, log2_keys);
  if (touched.hi == 0) return touched;
  return {range.lo > touched.lo << log2_keys ? touched.lo + 1 : touched.lo,
          range.hi < lesser(touched.hi << log2_keys, keys) ? touched.hi - 1 : touched.hi};
}

// An entry of a block mask is one of these, or else the number of a pattern.
static const int kBlockHidden = -1;
static const int kBlockVisible = -2;

ANYATTN_RULE bool is_bad_block(int entry, int pattern_count) { return entry < kBlockVisible || entry >= pattern_count; }

// Only for such an entry may a kernel read block_patterns. Key j of a block's row is bit j % 32 of word j / 32.
ANYATTN_RULE bool has_pattern(int entry, int pattern_count) { return entry >= 0 && entry < pattern_count; }

ANYATTN_RULE unsigned flags_of_block(int entry) {
  if (entry == kBlockVisible) return kSomeVisible;
  return entry < 0 ? kSomeMasked : kSomeVisible | kSomeMasked;
}

}  // namespace anyattn::rules
