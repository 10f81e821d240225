#include "rules/visibility.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <ostream>
#include <vector>

#include "rules/sequence.h"

namespace anyattn::rules {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();
constexpr int kLeast = std::numeric_limits<int>::min();

// Holds a band's arguments, and computes visibility from the definition in 64-bit arithmetic.
struct Window {
  int rows, keys, start, offset, left, right;

  [[nodiscard]] bool shows(int64_t row, int64_t key) const {
    const int64_t behind = row + offset - key;
    return row < rows && key >= start && key < keys && (left == kUnbounded || behind <= left) &&
           (right == kUnbounded || -behind <= right);
  }
  [[nodiscard]] Band band() const { return make_band(rows, {start, keys}, offset, left, right); }

  friend std::ostream& operator<<(std::ostream& stream, const Window& window) {
    return stream << window.rows << " x " << window.keys << ", start " << window.start << ", offset " << window.offset
                  << ", left " << window.left << ", right " << window.right;
  }
};

std::vector<Window> windows(int rows, int keys) {
  const auto distances = {kUnbounded, 0, 1, 3, kPositionLimit - 1, kPositionLimit, kMost - 2, kMost};
  std::vector<Window> all;
  for (const int offset : {kLeast, kLeast + 3, -kPositionLimit - 1, -kPositionLimit, -kPositionLimit + 2, -7, -2, 0, 1,
                           4, 9, kPositionLimit - 2, kPositionLimit, kPositionLimit + 1, kMost - 1, kMost}) {
    for (const int left : distances) {
      for (const int right : distances) {
        for (const int start : {0, keys / 3, keys}) all.push_back({rows, keys, start, offset, left, right});
      }
    }
  }
  return all;
}

int count_in(Range range, const std::function<bool(int)>& holds) {
  int count = 0;
  for (int index = range.lo; index < range.hi; ++index) count += holds(index) ? 1 : 0;
  return count;
}

// Indices just outside the band must not be in any range either.
void expect_tile_ranges(const Window& window, Range tile) {
  const Band band = window.band();
  const int used_rows = std::min(tile.hi, window.rows) - tile.lo;
  for (int index = 0; index < 7; ++index) {
    const int rows = count_in(tile, [&](int row) { return window.shows(row, index); });
    const int keys = count_in(tile, [&](int key) { return window.shows(index, key); });
    ASSERT_EQ(contains(keys_of_any_row(band, tile), index), rows > 0) << window;
    ASSERT_EQ(contains(keys_of_every_row(band, tile), index), rows > 0 && rows == used_rows) << window;
    ASSERT_EQ(contains(rows_of_any_key(band, tile), index), keys > 0) << window;
    ASSERT_EQ(contains(rows_of_every_key(band, tile), index), keys > 0 && keys == tile.hi - tile.lo) << window;
  }
}

TEST(Visibility, TileRangesAreExact) {
  for (const auto& [rows, keys] : {std::pair{0, 3}, {3, 0}, {4, 6}, {6, 3}}) {
    for (const Window& window : windows(rows, keys)) {
      for (const Range tile : {Range{0, 1}, {0, 4}, {2, 2}, {1, 3}, {2, 5}, {4, 8}}) {
        ASSERT_NO_FATAL_FAILURE(expect_tile_ranges(window, tile));
      }
    }
  }
}

TEST(Visibility, PairsAreExactAtBothEndsOfTheLongestSequence) {
  constexpr int kLongest = kPositionLimit - 1;
  const auto places = {0, 1, 2, 5, kLongest - 3, kLongest - 2, kLongest - 1};
  for (const Window& window : windows(kLongest, kLongest)) {
    for (const int row : places) {
      for (const int key : places) {
        ASSERT_EQ(sees(window.band(), row, key), window.shows(row, key)) << window;
        ASSERT_EQ(has_key(window.band(), key) && contains(rows_of_key(window.band(), key), row), window.shows(row, key))
            << window;
      }
    }
  }
}

TEST(Visibility, ARowPastTheBandSeesNothing) {
  EXPECT_FALSE(sees(make_band(2, {0, 5}, 0, kUnbounded, kUnbounded), 2, 0));
}

TEST(Visibility, TilesTouchingCoverARangeAndNoMore) {
  for (int lo = 0; lo < 10; ++lo) {
    for (int hi = 0; hi < 10; ++hi) {
      for (int tile = 0; tile < 4; ++tile) {
        const bool touched = count_in({lo, hi}, [&](int index) { return index / 4 == tile; }) > 0;
        EXPECT_EQ(contains(tiles_touching({lo, hi}, 4), tile), touched) << lo << " to " << hi;
      }
    }
  }
}

TEST(Visibility, VarlenRowsStayWithinTheTotal) {
  const auto offsets = {kLeast, -1, 0, 3, 10, 11, kMost};
  for (const int begin : offsets) {
    for (const int end : offsets) {
      const Range rows = varlen_rows(begin, end, 10);
      EXPECT_TRUE(0 <= rows.lo && rows.lo <= rows.hi && rows.hi <= 10) << begin << " to " << end;
      for (int row = 0; row < 10; ++row) EXPECT_EQ(contains(rows, row), begin <= row && row < end);
    }
  }
}

}  // namespace
}  // namespace anyattn::rules
