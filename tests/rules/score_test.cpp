#include "rules/score.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace anyattn::rules {
namespace {

TEST(Score, SoftcapAndItsDerivativeAgree) {
  const auto capped = [](double score) { return 3 * std::tanh(score / 3); };
  for (const float dot : {-9.0F, -0.5F, 0.0F, 2.0F}) {
    const float tanh_value = std::tanh(dot * 0.5F / 3);
    EXPECT_NEAR(softcapped(tanh_value, 3), capped(0.5 * dot), 1e-6);
    EXPECT_NEAR(softcap_derivative(tanh_value), (capped(0.5 * dot + 1e-5) - capped(0.5 * dot - 1e-5)) / 2e-5, 1e-6);
  }
}

TEST(Score, AlibiIsExactToF32ForAnyOffset) {
  constexpr int kFar = (1 << 30) - 2;
  for (const int offset : {std::numeric_limits<int>::min(), -kFar, -3, 0, 5, kFar, std::numeric_limits<int>::max()}) {
    for (const int row : {0, 7, kFar}) {
      for (const int key : {0, 9, kFar - 1}) {
        const double exact = -0.25 * std::abs(static_cast<double>(offset) + row - key);
        EXPECT_NEAR(alibi_bias(0.25F, offset, row, key), exact, -exact * 0x1p-22) << offset << " " << row << " " << key;
      }
    }
  }
}

TEST(Score, TheRelativeColumnIsExactForAnyOffset) {
  constexpr int kFar = (1 << 30) - 2;
  for (const int offset :
       {std::numeric_limits<int>::min(), -kFar - 9, -kFar, -3, 0, 5, kFar, kFar + 9, std::numeric_limits<int>::max()}) {
    for (const int radius : {0, 1, 128, (1 << 29) - 1}) {
      for (const int row : {0, 7, kFar}) {
        for (const int key : {0, 9, kFar}) {
          const int64_t distance = std::clamp<int64_t>(int64_t{key} - row - offset, -radius, radius);
          EXPECT_EQ(relative_column(radius, offset, row, key), distance + radius) << offset << " " << row << " " << key;
        }
      }
    }
  }
}

TEST(Score, TheChainAppliesSoftcapBeforeBiasAndAlibi) {
  for (const float scaled : {-20.0F, -0.21F, -0.19F, 0.0F, 1e-4F, 0.7F, 50.0F}) {
    const Score capped = modified_score({.softcap = 3, .alibi_slope = 0.5F, .q_offset = 2}, scaled, 1.25F, 1, 7);
    EXPECT_NEAR(capped.value, 3 * std::tanh(scaled) + 1.25 - 2, 1e-6);
    EXPECT_NEAR(capped.derivative, 1 / std::pow(std::cosh(scaled), 2), 1e-6);
    const Score plain = modified_score({}, scaled, 0, 1, 7);
    EXPECT_EQ(plain.value, scaled);
    EXPECT_EQ(plain.derivative, 1);
  }
}

TEST(Score, GradientIsThatOfASoftmax) {
  // The two keys have the values 3 and -1, so out is 4 p - 1.
  const auto share = [](double score) { return 1 / (1 + std::exp(-score)); };
  const auto p = static_cast<float>(share(0.3));
  EXPECT_NEAR(score_gradient(p, 3, 4 * p - 1), 4 * (share(0.3 + 1e-5) - share(0.3 - 1e-5)) / 2e-5, 1e-6);
}

}  // namespace
}  // namespace anyattn::rules
