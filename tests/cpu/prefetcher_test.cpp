#include "cpu/prefetcher.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace anyattn::cpu {
namespace {

class Prefetching : public testing::Test {
 protected:
  void add(int rows, int columns, int row_stride, int column_stride = 1) {
    prefetcher.add(Matrix{memory_.data(), DType::f32, rows, columns, row_stride, column_stride});
  }

  int fetch_all() {
    int count = 0;
    for (Lines lines = prefetcher.take(); !lines.is_empty(); lines = prefetcher.take()) {
      for (; !lines.is_empty(); ++count) lines.fetch_one();
    }
    return count;
  }

  Prefetcher prefetcher;

 private:
  std::vector<std::byte> memory_ = std::vector<std::byte>(4096);
};

TEST_F(Prefetching, FetchesEachLineOfAMatrixOnce) {
  add(8, 20, 64);
  EXPECT_EQ(fetch_all(), 16);
  add(8, 20, 20);
  EXPECT_EQ(fetch_all(), 10);
  add(8, 20, 0);
  EXPECT_EQ(fetch_all(), 2);
  add(8, 20, 1, 8);
  EXPECT_EQ(fetch_all(), 0);
}

TEST_F(Prefetching, GoesOnWhereAGemmLeftOff) {
  add(4, 32, 64);
  add(4, 32, 32);
  Lines lines = prefetcher.take();
  lines.fetch_one();
  prefetcher.add(lines);
  prefetcher.fetch(10);
  EXPECT_EQ(fetch_all(), 5);
}

TEST_F(Prefetching, LeavesOutMatricesBeyondItsCapacity) {
  for (int matrix = 0; matrix <= Prefetcher::kCapacity; ++matrix) add(1, 16, 16);
  EXPECT_EQ(fetch_all(), Prefetcher::kCapacity);
}

}  // namespace
}  // namespace anyattn::cpu
