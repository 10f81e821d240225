#include "rules/paging.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>

namespace anyattn::rules {
namespace {

constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr int kSmallestInt = std::numeric_limits<int>::min();

TEST(Paging, RowsFillOnePageAfterAnother) {
  for (const int page_size : {1, 3, 16}) {
    for (int index = 0, page = 0; page < 3; ++page) {
      for (int row = 0; row < page_size; ++row, ++index) {
        EXPECT_EQ(page_row(index, page_size).page, page);
        EXPECT_EQ(page_row(index, page_size).row, row);
      }
    }
  }
}

TEST(Paging, AnyEntryListsAPageOfTheCache) {
  for (const auto& [entry, page] : {std::pair{kSmallestInt, 0}, {-1, 0}, {3, 3}, {6, 6}, {7, 6}, {kLargestInt, 6}}) {
    EXPECT_EQ(listed_page(entry, 7), page);
  }
}

TEST(Paging, AWideSlotIsInTheCacheOnlyIfItsWholeValueIs) {
  for (const int64_t high : {kSmallestInt, -1, 0, 1, kLargestInt}) {
    for (const uint32_t low : {0U, 99U, 100U, 0x80000000U, 0xffffffffU}) {
      const int64_t slot = high * (int64_t{1} << 32) + low;
      const int narrow = narrowed_slot(static_cast<int>(low), static_cast<int>(high));
      EXPECT_EQ(is_in_cache(narrow, 100), slot >= 0 && slot < 100) << slot;
    }
  }
}

}  // namespace
}  // namespace anyattn::rules
