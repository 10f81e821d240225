#include "rules/tile_mask.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>

namespace anyattn::rules {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();
constexpr int kLeast = std::numeric_limits<int>::min();
constexpr int kLongest = kPositionLimit - 1;
constexpr std::array kBounds = {kLeast, -64, -1,  0,   1,   31,  32,  33,       63,   64,
                                65,     127, 128, 129, 199, 200, 256, kLongest, kMost};

bool holds(Range range, int index) { return range.lo <= index && index < range.hi; }

TEST(TileMask, BitsAreThoseOfTheRange) {
  for (const int lo : kBounds) {
    for (const int hi : kBounds) {
      for (const int first : {0, 1, 32, 97, kLongest - 5}) {
        unsigned expected = 0;
        for (int bit = 0; bit < 32; ++bit) expected |= holds({lo, hi}, first + bit) ? 1U << bit : 0;
        EXPECT_EQ(bits_of_range({lo, hi}, first), expected) << lo << " " << hi << " " << first;
      }
    }
  }
}

void expect_exact_tiles(Range range, int keys, int log2_keys) {
  SCOPED_TRACE(testing::Message() << range.lo << " " << range.hi << " of " << keys << " by 2^" << log2_keys);
  for (int tile = 0; tile < 6; ++tile) {
    const int first = tile << log2_keys;
    const int end = std::min(first + (1 << log2_keys), keys);
    int seen = 0;
    for (int key = first; key < end; ++key) seen += holds(range, key) ? 1 : 0;
    EXPECT_EQ(holds(tiles_touched_by(range, keys, log2_keys), tile), seen > 0) << tile;
    EXPECT_EQ(holds(tiles_covered_by(range, keys, log2_keys), tile), seen > 0 && seen == end - first) << tile;
  }
}

TEST(TileMask, ARangeTouchesAndCoversJustItsTiles) {
  for (const int lo : kBounds) {
    for (const int hi : kBounds) {
      for (const int keys : {0, 1, 64, 200, 256}) {
        for (const int log2_keys : {6, 7}) expect_exact_tiles({lo, hi}, keys, log2_keys);
      }
    }
  }
}

TEST(TileMask, TilesWidenOnlyWhenARowHasTooMany) {
  for (const int keys : {0, 1, 131072}) EXPECT_EQ(log2_mask_tile_keys(keys), 6);
  EXPECT_EQ(log2_mask_tile_keys(131073), 7);
  EXPECT_EQ(log2_mask_tile_keys(262144), 7);
  EXPECT_EQ(log2_mask_tile_keys(262145), 8);
  const Range all = tiles_covered_by({kLeast, kMost}, kLongest, log2_mask_tile_keys(kLongest));
  EXPECT_EQ(all.lo, 0);
  EXPECT_EQ(all.hi, kMostMaskTilesInRow);
}

TEST(TileMask, VarlenSequencesShareNoRowOfTiles) {
  for (int begin = 0; begin < 130; ++begin) {
    for (int rows = 0; rows < 130; ++rows) {
      const int tiles = (rows + kMaskBlock - 1) / kMaskBlock;
      ASSERT_LE(first_mask_tile_row(3, begin) + tiles, first_mask_tile_row(4, begin + rows)) << begin << " " << rows;
    }
  }
}

TEST(TileMask, FlagsUnderTwoMasksNeverUnderstate) {
  // A part of two scores has a bit for each that is visible.
  const auto flags = [](unsigned bits) { return (bits != 0 ? kSomeVisible : 0) | (bits != 3 ? kSomeMasked : 0); };
  for (unsigned first = 0; first < 4; ++first) {
    for (unsigned second = 0; second < 4; ++second) {
      const bool are_disjoint_halves = first != 0 && second != 0 && (first & second) == 0;
      EXPECT_EQ(flags_under_both(flags(first), flags(second)),
                flags(first & second) | (are_disjoint_halves ? kSomeVisible : 0));
    }
  }
}

TEST(TileMask, AnEntryIsHiddenVisiblePatternedOrBad) {
  EXPECT_EQ(flags_of_block(kBlockHidden), kSomeMasked);
  EXPECT_EQ(flags_of_block(kBlockVisible), kSomeVisible);
  EXPECT_EQ(flags_of_block(0), kSomeVisible | kSomeMasked);
  for (const int entry : {kLeast, -3, -2, -1, 0, 1, 2, kMost}) {
    EXPECT_EQ(has_pattern(entry, 2), entry == 0 || entry == 1) << entry;
    EXPECT_EQ(is_bad_block(entry, 2), entry == kLeast || entry == -3 || entry == 2 || entry == kMost) << entry;
  }
  EXPECT_TRUE(is_bad_block(0, 0));
}

}  // namespace
}  // namespace anyattn::rules
