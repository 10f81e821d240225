#include "cpu/scratch_cache.hpp"

#include <gtest/gtest.h>

#include <stdexcept>

#include "core/error.hpp"

namespace anyattn::cpu {
namespace {

TEST(ScratchCache, LendsTheSameBlockAgainUntilItIsTooSmall) {
  ScratchCache cache;
  cache.lend(5000, [](core::Buffer buffer) { buffer.pointer<char>()[999] = 42; });
  cache.lend(1000, [](core::Buffer buffer) { EXPECT_EQ(buffer.pointer<char>()[999], 42); });
  EXPECT_EQ(cache.bytes_kept(), 5000U);
  cache.lend(9000, [](core::Buffer buffer) { EXPECT_TRUE(buffer.aligned_to(256)); });
  EXPECT_EQ(cache.bytes_kept(), 9000U);
}

TEST(ScratchCache, NeverLendsABlockTwiceAtOnce) {
  ScratchCache cache;
  cache.lend(100, [](core::Buffer /*unused*/) {});
  cache.lend(100, [&](core::Buffer outer) {
    cache.lend(100, [&](core::Buffer inner) { EXPECT_NE(inner.pointer(), outer.pointer()); });
  });
}

TEST(ScratchCache, KeepsNoMoreThanItsBound) {
  ScratchCache cache;
  cache.lend(ScratchCache::kMostBytesKept + 1, [](core::Buffer /*unused*/) {});
  EXPECT_EQ(cache.bytes_kept(), 0U);
}

TEST(ScratchCache, TakesItsBlockBackAfterAnError) {
  ScratchCache cache;
  EXPECT_THROW(cache.lend(100, [](core::Buffer /*unused*/) { throw std::logic_error("refused"); }), std::logic_error);
  EXPECT_EQ(cache.bytes_kept(), 100U);
}

TEST(ScratchCache, RefusesASizeThatWouldWrapAround) {
  ScratchCache cache;
  EXPECT_THROW(cache.lend(UINT64_MAX - 8, [](core::Buffer /*unused*/) {}), core::Error);
}

}  // namespace
}  // namespace anyattn::cpu
