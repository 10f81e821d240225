#include "rules/softmax.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace anyattn::rules {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

TEST(Softmax, MergingKeepsTheSumOfExponentials) {
  const SoftmaxMerge merged = merge_softmax({1, 3}, {2.5F, 2});
  EXPECT_EQ(merged.state.max, 2.5F);
  EXPECT_NEAR(merged.state.sum * std::exp(2.5), 3 * std::exp(1.0) + 2 * std::exp(2.5), 1e-5);
  EXPECT_NEAR(merged.a_factor, std::exp(-1.5), 1e-7);
  EXPECT_EQ(merged.b_factor, 1);
}

TEST(Softmax, AnEmptyStateChangesNothing) {
  for (const SoftmaxState empty : {SoftmaxState{kHidden, 0}, SoftmaxState{kLowest, 0}}) {
    for (const float largest : {kLowest, -1e9F, 4.0F}) {
      const SoftmaxMerge merged = merge_softmax(empty, {largest, 5});
      EXPECT_EQ(merged.state.max, largest);
      EXPECT_EQ(merged.state.sum, 5);
      EXPECT_EQ(merged.b_factor, 1);
    }
    const SoftmaxResult result = finish_softmax(merge_softmax(empty, empty).state, kHidden);
    EXPECT_EQ(result.factor, 0);
    EXPECT_EQ(result.lse, kHidden);
  }
}

TEST(Softmax, ASinkTakesItsShare) {
  const SoftmaxResult result = finish_softmax({2, 3}, 2);
  EXPECT_EQ(result.factor, 0.25F);
  EXPECT_NEAR(result.lse, 2 + std::log(4.0), 1e-6);
  EXPECT_EQ(finish_softmax({kHidden, 0}, -7).lse, -7);
}

TEST(Softmax, ARowAtTheLowestFloatIsAMean) { EXPECT_EQ(finish_softmax({kLowest, 4}, kHidden).factor, 0.25F); }

TEST(Softmax, ANanIsNotLost) {
  for (const SoftmaxResult result : {finish_softmax({kHidden, 0}, NAN), finish_softmax({NAN, 1}, kHidden),
                                     finish_softmax(merge_softmax({-1e9F, NAN}, {0, 1}).state, 0)}) {
    EXPECT_TRUE(std::isnan(result.factor));
    EXPECT_TRUE(std::isnan(result.lse));
  }
}

}  // namespace
}  // namespace anyattn::rules
